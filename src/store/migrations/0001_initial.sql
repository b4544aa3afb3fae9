-- Sealed values are base64 text and times are milliseconds since the epoch, which any SQL database can hold.

CREATE TABLE keys (
    name   TEXT PRIMARY KEY,
    sealed TEXT NOT NULL
);

CREATE TABLE secrets (
    name       TEXT PRIMARY KEY,
    sealed     TEXT NOT NULL,
    version    BIGINT NOT NULL,
    updated_at BIGINT NOT NULL
);

CREATE TABLE leases (
    id         TEXT PRIMARY KEY,
    token_hash TEXT NOT NULL,
    terms      TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);
