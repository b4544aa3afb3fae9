-- The console's one-time links and sessions, by the SHA-256 of what the browser presents.
CREATE TABLE passes (
    hash       TEXT PRIMARY KEY,
    token_hash TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);

-- How many requests had each decision, by the minute since the epoch.
CREATE TABLE tallies (
    minute  BIGINT PRIMARY KEY,
    allowed BIGINT NOT NULL,
    asked   BIGINT NOT NULL,
    refused BIGINT NOT NULL
);
