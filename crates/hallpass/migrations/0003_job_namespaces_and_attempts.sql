-- A row whose namespace is '' was written at schema version 2, and counts for every namespace.
-- A version 2 runner names the dropped key in its INSERT, so it cannot start an attempt.
ALTER TABLE hallpass_job_runs
    ADD namespace text COLLATE "C" NOT NULL DEFAULT '',
    ADD period_end timestamptz,
    -- The epoch of the lock store that granted the attempt's lock. Only runners in that epoch may
    -- retry the period. Null if unknown, or if the runner recorded its result after losing the lock.
    ADD store_epoch bigint,
    DROP CONSTRAINT hallpass_job_runs_pkey,
    ADD PRIMARY KEY (job, namespace, period);
ALTER TABLE hallpass_job_runs ALTER namespace DROP DEFAULT;
CREATE INDEX ON hallpass_job_runs (job, period);

-- The attempts of a period before its latest, which is in hallpass_job_runs.
CREATE TABLE hallpass_job_attempts (
    job         text        NOT NULL,
    namespace   text COLLATE "C" NOT NULL,
    period      timestamptz NOT NULL,
    attempt     integer     NOT NULL,
    status      text        NOT NULL CHECK (status IN ('failed', 'abandoned')),
    runner      text        NOT NULL,
    token       bigint      NOT NULL,
    started_at  timestamptz NOT NULL,
    finished_at timestamptz,
    error       text,
    PRIMARY KEY (job, namespace, period, attempt),
    FOREIGN KEY (job, namespace, period) REFERENCES hallpass_job_runs ON DELETE CASCADE
);

-- One row for each job. Its foreign key protects the newest run, which prevents earlier periods
-- from starting. The heartbeat is not in hallpass_job_runs, where it would cause serialization
-- failures in the transaction that records a success.
CREATE TABLE hallpass_jobs (
    job                  text        NOT NULL,
    namespace            text COLLATE "C" NOT NULL,
    period               timestamptz NOT NULL,
    token                bigint      NOT NULL,
    heartbeat_expires_at timestamptz NOT NULL,
    PRIMARY KEY (job, namespace),
    FOREIGN KEY (job, namespace, period) REFERENCES hallpass_job_runs
);

-- Keeps a job in one schema of the database. Roles may have no privileges on each other's schemas,
-- but all can read the catalog, so the comment of hallpass_jobs lists a hash of each of its keys.
CREATE FUNCTION hallpass_register_job() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    job_key constant text := coalesce(NEW.namespace, OLD.namespace) || '/' || coalesce(NEW.job, OLD.job);
    entry constant text := left(encode(sha256(convert_to(job_key, 'UTF8')), 'hex'), 16) || ' ';
    entries text;
    other_schema text;
BEGIN
    -- The key is "hp-jobs!" in ASCII.
    PERFORM pg_advisory_xact_lock(x'68702d6a6f627321'::bigint);
    entries := replace(coalesce(obj_description(TG_RELID, 'pg_class'), ''), entry, '');
    IF TG_OP = 'INSERT' THEN
        SELECT nspname INTO other_schema
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = TG_TABLE_NAME AND pg_class.oid <> TG_RELID
            AND strpos(obj_description(pg_class.oid, 'pg_class'), entry) > 0;
        IF FOUND THEN
            RAISE 'the job is registered in the schema %', other_schema
                USING ERRCODE = 'HP101', SCHEMA = other_schema;
        END IF;
        entries := entries || entry;
    END IF;
    EXECUTE format('COMMENT ON TABLE %I.%I IS %L', TG_TABLE_SCHEMA, TG_TABLE_NAME, entries);
    RETURN NULL;
END
$$;
CREATE TRIGGER hallpass_register_job AFTER INSERT OR DELETE ON hallpass_jobs
FOR EACH ROW EXECUTE FUNCTION hallpass_register_job();
REVOKE EXECUTE ON FUNCTION hallpass_register_job FROM PUBLIC;

INSERT INTO hallpass_migrations (version) VALUES (3);
