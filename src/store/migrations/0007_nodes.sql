-- `notices` is the latest notice's id, and every write locks that row. `audit` is the length of the shared log.
CREATE TABLE counters (
    name  TEXT PRIMARY KEY,
    value BIGINT NOT NULL
);
INSERT INTO counters VALUES ('notices', 0), ('audit', 0);

-- The rest is used only where nodes share the store.

-- What has changed, for every node to read again.
CREATE TABLE notices (
    id    BIGINT PRIMARY KEY,
    topic TEXT NOT NULL,
    item  TEXT NOT NULL
);

CREATE TABLE documents (
    name    TEXT PRIMARY KEY,
    content TEXT NOT NULL
);

-- Large bodies of open questions. Each has a key of its own, which its question holds.
CREATE TABLE bodies (
    name      TEXT NOT NULL,
    number    BIGINT NOT NULL,
    block     TEXT NOT NULL,
    forget_at BIGINT NOT NULL,
    PRIMARY KEY (name, number)
);

-- Whole lines of the audit log, by where they start in it.
CREATE TABLE audit (
    start BIGINT PRIMARY KEY,
    at    BIGINT NOT NULL,
    lines TEXT NOT NULL
);
CREATE INDEX audit_by_at ON audit (at);

-- How much of each node's own log is in `audit`.
CREATE TABLE shipped (
    node   TEXT PRIMARY KEY,
    length BIGINT NOT NULL
);

-- 0 is pending, 1 is a yes that has yet to be spent, and 2 is closed. It only ever rises.
ALTER TABLE questions ADD COLUMN stage BIGINT NOT NULL DEFAULT 0;
ALTER TABLE grants ADD COLUMN claimed_until BIGINT NOT NULL DEFAULT 0;
