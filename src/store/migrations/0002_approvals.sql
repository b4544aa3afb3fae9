CREATE TABLE questions (
    id        TEXT PRIMARY KEY,
    sealed    TEXT NOT NULL,
    forget_at BIGINT NOT NULL
);

CREATE TABLE releases (
    id         TEXT PRIMARY KEY,
    record     TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);

-- Callbacks that the webhook's receiver has yet to accept.
CREATE TABLE deliveries (
    id       TEXT PRIMARY KEY,
    sealed   TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    due_at   BIGINT NOT NULL
);
CREATE INDEX deliveries_by_due_at ON deliveries (due_at);

CREATE TABLE tokens (
    id         TEXT PRIMARY KEY,
    token_hash TEXT NOT NULL,
    record     TEXT NOT NULL
);

CREATE TABLE suspensions (
    target TEXT PRIMARY KEY
);
