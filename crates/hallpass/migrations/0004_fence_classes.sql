-- Fences for permits, for the ancestors of nested requests, and for snapshots that predate a commit.
--
-- Transactions of one holder class may overlap, and those of different classes may not:
--   0        readers
--   n > 1    holders of one of n permits
--   -token   one exclusive hold, with the requests that are nested in it
--
-- Every transaction except an exclusive holder's own inserts a row into hallpass_shared_fences.
-- Its position is the class, or for permits n * 2^20 plus the slot.
--
-- A snapshot cannot show an uncommitted row, or one committed later, but a constraint does. A probe
-- is an INSERT ... ON CONFLICT DO NOTHING that is always rolled back. It waits for an uncommitted
-- conflicting row, and above READ COMMITTED it raises serialization_failure for a hidden one. Only
-- a probe sets probed_ids and probed_positions, so other rows never conflict with each other.
ALTER TABLE hallpass_shared_fences
    ADD COLUMN class_position bigint NOT NULL DEFAULT 0,
    ADD COLUMN probed_ids int8multirange,
    ADD COLUMN probed_positions int8multirange,
    ADD CONSTRAINT hallpass_shared_fences_probe EXCLUDE USING gist (
        int8range(hallpass_fence_key(namespace, name), hallpass_fence_key(namespace, name), '[]')
            WITH &&,
        coalesce(probed_ids, int8multirange(int8range(id, id, '[]'))) WITH &&,
        coalesce(probed_positions, int8multirange(int8range(class_position, class_position, '[]')))
            WITH &&);

-- Makes the server end this transaction if its client stalls, unless a stricter limit is set.
CREATE OR REPLACE FUNCTION hallpass_limit_idle(idle_ms integer) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    idle constant text := current_setting('idle_in_transaction_session_timeout');
    ignored text;
BEGIN
    IF idle = '0' OR idle::interval > idle_ms * interval '1 ms' THEN
        ignored := set_config('idle_in_transaction_session_timeout', idle_ms::text, true);
    END IF;
    -- TCP keepalives stop a NAT gateway from dropping the connection in mid-transaction.
    ignored := set_config('tcp_keepalives_idle', '2', true);
    -- A session whose client stops reading a large result does not count as idle.
    RETURN set_config('tcp_user_timeout', idle_ms::text, true);
END
$$;

-- A further advisory lock of the name whose fence key is lock_key:
--   0        shared by the transactions that fence the name as an ancestor's
--   n > 0    held by the transaction in permit slot n
--   -token   held by the open transaction of that exclusive hold
CREATE FUNCTION hallpass_fence_subkey(lock_key bigint, number bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT pg_catalog.hashint8extended(number, lock_key)
$$;

-- Whether another session holds the advisory lock in a conflicting mode. No interrupt is handled
-- within the expression, so the session-level lock cannot outlive it.
CREATE FUNCTION hallpass_is_locked(lock_key bigint, shared boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT CASE
        WHEN shared THEN CASE WHEN pg_try_advisory_lock_shared(lock_key)
            THEN pg_advisory_unlock_shared(lock_key) ELSE false END
        WHEN pg_try_advisory_lock(lock_key) THEN pg_advisory_unlock(lock_key)
        ELSE false END;
END
$$;

-- Locks and returns a free slot from 1 to slot_count. PostgreSQL cannot wait for any one of several
-- locks, so this polls.
CREATE FUNCTION hallpass_lock_slot(lock_key bigint, slot_count integer, wait_ms integer)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    deadline constant timestamptz := clock_timestamp() + wait_ms * interval '1 ms';
BEGIN
    LOOP
        FOR slot IN 1..slot_count LOOP
            IF pg_try_advisory_xact_lock(hallpass_fence_subkey(lock_key, slot)) THEN
                RETURN slot;
            END IF;
        END LOOP;
        IF clock_timestamp() >= deadline THEN
            RAISE lock_not_available;
        END IF;
        PERFORM pg_sleep(0.01);
    END LOOP;
END
$$;

-- Whether a transaction that the snapshot hides may have committed a fence of the name. A probe
-- would wait for the transaction that has the row now, so this reads commit statuses instead.
-- newest_xid is a transaction id that was assigned just now.
CREATE FUNCTION hallpass_may_hide_commit(lock_namespace text, lock_name bytea, newest_xid xid)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    own constant bigint := pg_current_xact_id()::text::bigint;
    snapshot constant pg_snapshot := pg_current_snapshot();
    newest constant bigint := own + ((newest_xid::text::bigint - own) & 4294967295);
    successor bigint;
BEGIN
    SELECT xmax::text::bigint INTO successor FROM hallpass_fences
    WHERE namespace = lock_namespace AND name = lock_name;
    IF FOUND THEN
        RETURN successor <> 0 AND pg_xact_status(
            (newest - ((newest - successor) & 4294967295))::text::xid8) = 'committed';
    END IF;
    -- The snapshot has no row, so any transaction that it hides may have inserted the first.
    RETURN EXISTS (
        SELECT FROM (
            SELECT pg_snapshot_xip(snapshot)
            UNION ALL
            SELECT generate_series(pg_snapshot_xmax(snapshot)::text::bigint, newest)::text::xid8
        ) AS hidden (id)
        WHERE pg_xact_status(id) = 'committed');
END
$$;

-- Waits for the open transactions of other classes. Above READ COMMITTED, it raises
-- serialization_failure if the snapshot hides a commit by one of them, or in this permit slot.
CREATE PROCEDURE hallpass_probe_fence(
    lock_namespace text, lock_name bytea, holder_class bigint, slot integer, inherited boolean
) LANGUAGE plpgsql AS $$
DECLARE
    lock_key constant bigint := hallpass_fence_key(lock_namespace, lock_name);
    has_snapshot constant boolean := current_setting('transaction_isolation') NOT LIKE 'read %';
    other_positions int8multirange := '{(,)}';
    newest_xid xid;
    -- An open transaction of the same hold has already waited for earlier exclusive holders.
    is_covered constant boolean := inherited AND holder_class < 0
        AND hallpass_is_locked(hallpass_fence_subkey(lock_key, holder_class), true);
BEGIN
    IF holder_class <= 0 THEN
        other_positions := other_positions - int8multirange(int8range(holder_class, holder_class + 1));
    ELSE
        other_positions := other_positions
            - int8multirange(int8range(holder_class << 20, (holder_class + 1) << 20));
    END IF;
    IF slot > 0 THEN
        other_positions := other_positions + int8multirange(
            int8range((holder_class << 20) + slot, (holder_class << 20) + slot + 1));
    END IF;
    IF inherited AND NOT is_covered THEN
        PERFORM pg_advisory_xact_lock_shared(lock_key);
    END IF;

    -- At READ COMMITTED, a row that was committed during the wait conflicts once, and is then visible.
    LOOP
        INSERT INTO hallpass_shared_fences (namespace, name, token, probed_ids, probed_positions)
        SELECT lock_namespace, lock_name, 0,
            '{(,)}' - coalesce(range_agg(int8range(id, id, '[]')), '{}'), other_positions
        FROM hallpass_shared_fences WHERE namespace = lock_namespace AND name = lock_name
        ON CONFLICT DO NOTHING RETURNING xmin INTO newest_xid;
        EXIT WHEN FOUND;
    END LOOP;

    IF has_snapshot AND is_covered
        AND hallpass_may_hide_commit(lock_namespace, lock_name, newest_xid) THEN
        RAISE serialization_failure
            USING MESSAGE = 'could not serialize access: the snapshot may hide an earlier holder''s commit';
    END IF;

    IF has_snapshot AND NOT is_covered THEN
        INSERT INTO hallpass_fences VALUES (lock_namespace, lock_name, 0) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            -- The hidden row may have been pruned since.
            INSERT INTO hallpass_fence_floors VALUES (lock_namespace, 0) ON CONFLICT DO NOTHING;
        END IF;
    END IF;
    RAISE SQLSTATE 'HP000';
EXCEPTION WHEN SQLSTATE 'HP000' THEN
    -- The probes are rolled back, and the shared lock is released.
    NULL;
END
$$;

DROP PROCEDURE hallpass_fence;

-- Waits for the open transactions of conflicting holders, and then rejects or records the token.
--
-- shared is false only for an exclusive holder's own name, whose class is -own_token. A slot_count
-- above 0 limits how many transactions of the class overlap. inherited is true for a name that only
-- an ancestor holds: it keeps no lock on the fence key, which that ancestor's transactions need.
CREATE PROCEDURE hallpass_fence(
    lock_namespace text, lock_name bytea, own_token bigint, shared boolean,
    idle_ms integer, wait_ms integer,
    holder_class bigint DEFAULT 0, slot_count integer DEFAULT 0, inherited boolean DEFAULT false
) LANGUAGE plpgsql AS $$
DECLARE
    lock_key constant bigint := hallpass_fence_key(lock_namespace, lock_name);
    ignored text := hallpass_limit_idle(idle_ms);
    must_probe boolean := shared OR current_setting('transaction_isolation') NOT LIKE 'read %';
    usual_wait text;
    slot integer := 0;
    own_position bigint;
    own_id bigint;
    highest bigint;
BEGIN
    IF NOT shared THEN
        holder_class := -own_token;
    END IF;
    -- An uncontended exclusive holder at READ COMMITTED skips this block.
    IF (CASE WHEN must_probe THEN true
             WHEN NOT pg_try_advisory_xact_lock(lock_key) THEN true
             ELSE hallpass_is_locked(hallpass_fence_subkey(lock_key, 0), false) END) THEN
        usual_wait := current_setting('lock_timeout');
        ignored := set_config('lock_timeout', wait_ms::text, true);
        BEGIN
            IF NOT shared THEN
                PERFORM pg_advisory_xact_lock(lock_key);
            ELSIF inherited THEN
                PERFORM pg_advisory_xact_lock_shared(hallpass_fence_subkey(lock_key, 0));
            ELSE
                PERFORM pg_advisory_xact_lock_shared(lock_key);
            END IF;
            IF slot_count > 0 THEN
                slot := hallpass_lock_slot(lock_key, slot_count, wait_ms);
            END IF;
            -- The row is inserted before the probe, so at least one of two classes detects the
            -- other.
            IF shared THEN
                own_position := CASE WHEN holder_class > 0 THEN (holder_class << 20) + slot
                                     ELSE holder_class END;
                INSERT INTO hallpass_shared_fences (namespace, name, token, class_position)
                VALUES (lock_namespace, lock_name, own_token, own_position) RETURNING id INTO own_id;
            END IF;
            CALL hallpass_probe_fence(lock_namespace, lock_name, holder_class, slot, inherited);
        EXCEPTION WHEN lock_not_available THEN
            RAISE 'the fence is held by an open transaction'
                USING ERRCODE = 'HP002', DETAIL = encode(lock_name, 'hex');
        END;
        ignored := set_config('lock_timeout', usual_wait, true);
    END IF;

    IF NOT shared THEN
        ignored := pg_advisory_xact_lock(hallpass_fence_subkey(lock_key, holder_class));
        -- The fast path. An existing row's token is above every pruned token of its name.
        UPDATE hallpass_fences SET token = own_token
        WHERE namespace = lock_namespace AND name = lock_name AND token <= own_token
            AND NOT EXISTS (
                SELECT FROM hallpass_shared_fences
                WHERE namespace = lock_namespace AND name = lock_name AND token > own_token);
        IF FOUND THEN
            RETURN;
        END IF;
    END IF;

    -- One snapshot shows either a row or the floor that replaced it. The floor does not apply to an
    -- ancestor, such as a leader's hold, which can be older than any pruning age.
    SELECT greatest(
        coalesce(
            (SELECT token FROM hallpass_fences
             WHERE namespace = lock_namespace AND name = lock_name),
            (SELECT token FROM hallpass_fence_floors
             WHERE namespace = lock_namespace AND NOT inherited)),
        (SELECT max(token) FROM hallpass_shared_fences
         WHERE namespace = lock_namespace AND name = lock_name AND token > own_token
            AND holder_class <> CASE WHEN class_position > 0 THEN class_position >> 20
                                     ELSE class_position END)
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
    -- The new row supersedes those of its position, and those of earlier exclusive holds if it is
    -- of an exclusive hold itself.
    BEGIN
        DELETE FROM hallpass_shared_fences WHERE id IN (
            SELECT id FROM hallpass_shared_fences
            WHERE namespace = lock_namespace AND name = lock_name AND token <= own_token
                AND id <> own_id
                AND (class_position = own_position OR class_position < 0 AND own_position < 0)
            FOR UPDATE SKIP LOCKED);
    EXCEPTION WHEN serialization_failure THEN
        -- A transaction of the same class deleted one of them after the snapshot.
        NULL;
    END;
END
$$;

INSERT INTO hallpass_migrations (version) VALUES (4);
