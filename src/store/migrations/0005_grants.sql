-- The latest refresh token of each line. `line` is the SHA-256 of its first, which the secret holds.
CREATE TABLE grants (
    line   TEXT PRIMARY KEY,
    secret TEXT NOT NULL,
    sealed TEXT NOT NULL
);
