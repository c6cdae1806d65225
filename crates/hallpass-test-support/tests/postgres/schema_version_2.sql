-- pg_dump --inserts of a database that hallpass at commit 04af1ae (schema version 2) filled
-- through its public API, with the clock at 2020-01-02 12:00 UTC. The runner's name is replaced.

CREATE PROCEDURE public.hallpass_fence(IN lock_namespace text, IN lock_name bytea, IN own_token bigint, IN shared boolean, IN idle_ms integer, IN wait_ms integer)
    LANGUAGE plpgsql
    AS $$
DECLARE
    lock_key constant bigint := hallpass_fence_key(lock_namespace, lock_name);
    ignored text := hallpass_limit_idle(idle_ms);
    usual_wait text;
    highest bigint;
BEGIN
    IF NOT (CASE WHEN shared THEN pg_try_advisory_xact_lock_shared(lock_key)
                 ELSE pg_try_advisory_xact_lock(lock_key) END) THEN
        usual_wait := current_setting('lock_timeout');
        ignored := set_config('lock_timeout', wait_ms::text, true);
        BEGIN
            IF shared THEN
                PERFORM pg_advisory_xact_lock_shared(lock_key);
            ELSE
                PERFORM pg_advisory_xact_lock(lock_key);
            END IF;
        EXCEPTION WHEN lock_not_available THEN
            RAISE 'the fence is held by an open transaction'
                USING ERRCODE = 'HP002', DETAIL = encode(lock_name, 'hex');
        END;
        ignored := set_config('lock_timeout', usual_wait, true);
    END IF;

    IF shared THEN
        -- Above READ COMMITTED, this fails if a writer has committed since the snapshot.
        PERFORM FROM hallpass_fences
        WHERE namespace = lock_namespace AND name = lock_name FOR SHARE;
    ELSE
        -- The usual case. A row that exists is above all that was pruned of its name.
        UPDATE hallpass_fences SET token = own_token
        WHERE namespace = lock_namespace AND name = lock_name AND token <= own_token
            AND NOT EXISTS (
                SELECT FROM hallpass_shared_fences
                WHERE namespace = lock_namespace AND name = lock_name AND token > own_token);
        IF FOUND THEN
            RETURN;
        END IF;
    END IF;

    -- One snapshot shows either a row or the floor that replaced it.
    SELECT greatest(
        coalesce(
            (SELECT token FROM hallpass_fences
             WHERE namespace = lock_namespace AND name = lock_name),
            (SELECT token FROM hallpass_fence_floors WHERE namespace = lock_namespace)),
        (SELECT max(token) FROM hallpass_shared_fences
         WHERE namespace = lock_namespace AND name = lock_name AND NOT shared)
    ) INTO highest;
    IF highest > own_token THEN
        RAISE 'the fencing token % is stale: % has been seen', own_token, highest
            USING ERRCODE = 'HP001', DETAIL = encode(lock_name, 'hex'), HINT = highest;
    END IF;

    IF NOT shared THEN
        -- Only a row that the snapshot hides can conflict, and that is a serialization failure.
        INSERT INTO hallpass_fences VALUES (lock_namespace, lock_name, own_token)
        ON CONFLICT DO NOTHING;
        RETURN;
    END IF;
    INSERT INTO hallpass_shared_fences (namespace, name, token)
    SELECT lock_namespace, lock_name, own_token WHERE NOT EXISTS (
        SELECT FROM hallpass_shared_fences
        WHERE namespace = lock_namespace AND name = lock_name AND token >= own_token);
    -- At stricter levels, two readers that tidy the same row would fail each other.
    IF FOUND AND current_setting('transaction_isolation') = 'read committed' THEN
        DELETE FROM hallpass_shared_fences WHERE id IN (
            SELECT id FROM hallpass_shared_fences
            WHERE namespace = lock_namespace AND name = lock_name AND token < own_token
            FOR UPDATE SKIP LOCKED);
    END IF;
END
$$;

CREATE FUNCTION public.hallpass_fence_key(namespace text, name bytea) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    AS $$
    SELECT pg_catalog.hashtextextended(namespace || '/' || encode(name, 'hex'), 0)
$$;

CREATE FUNCTION public.hallpass_limit_idle(idle_ms integer) RETURNS text
    LANGUAGE plpgsql
    AS $$
DECLARE
    idle constant text := current_setting('idle_in_transaction_session_timeout');
    ignored text;
BEGIN
    IF idle = '0' OR idle::interval > idle_ms * interval '1 ms' THEN
        ignored := set_config('idle_in_transaction_session_timeout', idle_ms::text, true);
    END IF;
    -- A session whose client stops reading a large result does not count as idle.
    RETURN set_config('tcp_user_timeout', idle_ms::text, true);
END
$$;

CREATE TABLE public.hallpass_fence_floors (
    namespace text NOT NULL COLLATE pg_catalog."C",
    token bigint NOT NULL
);

CREATE TABLE public.hallpass_fences (
    namespace text NOT NULL COLLATE pg_catalog."C",
    name bytea NOT NULL,
    token bigint NOT NULL
)
WITH (fillfactor='70');

CREATE TABLE public.hallpass_idempotency_keys (
    scope bytea NOT NULL,
    key bytea NOT NULL,
    request_sha256 bytea NOT NULL,
    result text,
    created_at timestamp with time zone DEFAULT now() NOT NULL
);

CREATE TABLE public.hallpass_job_runs (
    job text NOT NULL,
    period timestamp with time zone NOT NULL,
    status text NOT NULL,
    attempts integer NOT NULL,
    runner text NOT NULL,
    token bigint NOT NULL,
    started_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone,
    error text,
    CONSTRAINT hallpass_job_runs_attempts_check CHECK ((attempts > 0)),
    CONSTRAINT hallpass_job_runs_status_check CHECK ((status = ANY (ARRAY['running'::text, 'succeeded'::text, 'failed'::text, 'abandoned'::text])))
);

CREATE TABLE public.hallpass_migrations (
    version integer NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);

CREATE TABLE public.hallpass_shared_fences (
    id bigint NOT NULL,
    namespace text NOT NULL COLLATE pg_catalog."C",
    name bytea NOT NULL,
    token bigint NOT NULL
);

ALTER TABLE public.hallpass_shared_fences ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.hallpass_shared_fences_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

INSERT INTO public.hallpass_fence_floors VALUES ('hallpass', 500);

INSERT INTO public.hallpass_fences VALUES ('hallpass', '\x6578636c7573697665', 1000);

INSERT INTO public.hallpass_idempotency_keys VALUES ('\x636861726765', '\x6b65792d31', '\xd2908f2c1bfee80ce83a18ebb365d6776f5b8d6e520b8893d0266972a18b0fb8', '42', '2027-01-10 06:31:37.407495+00');

INSERT INTO public.hallpass_job_runs VALUES ('succeeded', '2020-01-01 00:00:00+00', 'succeeded', 1, 'host:1', 1799562697224274, '2020-01-01 12:00:00+00', '2020-01-01 12:00:00+00', NULL);
INSERT INTO public.hallpass_job_runs VALUES ('succeeded', '2020-01-02 00:00:00+00', 'succeeded', 2, 'host:1', 1799562697288755, '2020-01-02 12:00:00+00', '2020-01-02 12:00:00+00', NULL);
INSERT INTO public.hallpass_job_runs VALUES ('failed', '2020-01-02 00:00:00+00', 'failed', 1, 'host:1', 1799562697306166, '2020-01-02 12:00:00+00', '2020-01-02 12:00:00+00', 'card declined');
INSERT INTO public.hallpass_job_runs VALUES ('running', '2020-01-02 00:00:00+00', 'running', 1, 'host:1', 1799562697320069, '2020-01-02 12:00:00+00', NULL, NULL);
INSERT INTO public.hallpass_job_runs VALUES ('abandoned', '2020-01-02 00:00:00+00', 'abandoned', 1, 'host:1', 1799562697342786, '2020-01-02 12:00:00+00', '2020-01-02 12:00:00+00', 'the runner crashed or lost its lock');

INSERT INTO public.hallpass_migrations VALUES (1, '2027-01-10 06:31:37.15271+00');
INSERT INTO public.hallpass_migrations VALUES (2, '2027-01-10 06:31:37.15271+00');

INSERT INTO public.hallpass_shared_fences OVERRIDING SYSTEM VALUE VALUES (1, 'hallpass', '\x736861726564', 1799562697390812);

SELECT pg_catalog.setval('public.hallpass_shared_fences_id_seq', 1, true);

ALTER TABLE ONLY public.hallpass_fence_floors
    ADD CONSTRAINT hallpass_fence_floors_pkey PRIMARY KEY (namespace);

ALTER TABLE ONLY public.hallpass_fences
    ADD CONSTRAINT hallpass_fences_pkey PRIMARY KEY (namespace, name);

ALTER TABLE ONLY public.hallpass_idempotency_keys
    ADD CONSTRAINT hallpass_idempotency_keys_pkey PRIMARY KEY (scope, key);

ALTER TABLE ONLY public.hallpass_job_runs
    ADD CONSTRAINT hallpass_job_runs_pkey PRIMARY KEY (job, period);

ALTER TABLE ONLY public.hallpass_migrations
    ADD CONSTRAINT hallpass_migrations_pkey PRIMARY KEY (version);

ALTER TABLE ONLY public.hallpass_shared_fences
    ADD CONSTRAINT hallpass_shared_fences_pkey PRIMARY KEY (id);

CREATE INDEX hallpass_idempotency_keys_created_at_idx ON public.hallpass_idempotency_keys USING btree (created_at);

CREATE INDEX hallpass_shared_fences_namespace_name_token_idx ON public.hallpass_shared_fences USING btree (namespace, name, token);

