-- As in `terms`, so that a sweep can find the children of a lease that has ended.
ALTER TABLE leases ADD COLUMN parent_id TEXT;
CREATE INDEX leases_by_parent ON leases (parent_id) WHERE parent_id IS NOT NULL;
