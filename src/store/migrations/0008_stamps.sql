-- Random, so that a node can tell its latest notice from another with the same id in a database that was put back.
ALTER TABLE notices ADD COLUMN stamp BIGINT NOT NULL DEFAULT 0;

-- How much of each file of a node's log is in `audit`.
ALTER TABLE shipped RENAME COLUMN node TO file;
