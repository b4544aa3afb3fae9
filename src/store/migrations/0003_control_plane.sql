-- Who had Keyward make the value: '' for an owner, else an agent's name. NULL where somebody set it.
ALTER TABLE secrets ADD COLUMN generated_by TEXT;

CREATE TABLE last_uses (
    subject TEXT PRIMARY KEY,
    record  TEXT NOT NULL
);

-- Host lists that agents have narrowed for themselves.
CREATE TABLE narrowings (
    agent   TEXT NOT NULL,
    subject TEXT NOT NULL,
    hosts   TEXT NOT NULL,
    PRIMARY KEY (agent, subject)
);

CREATE TABLE changes (
    id       BIGINT PRIMARY KEY,
    at       BIGINT NOT NULL,
    author   TEXT NOT NULL,
    sentence TEXT NOT NULL
);
