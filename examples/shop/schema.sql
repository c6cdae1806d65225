-- One transaction. Replicas that start together run it one at a time.
SELECT pg_advisory_xact_lock(hashtext('shop schema'));

CREATE TABLE IF NOT EXISTS stock (
    sku   text PRIMARY KEY,
    count bigint NOT NULL CHECK (count >= 0)
);

CREATE TABLE IF NOT EXISTS orders (
    id    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    state text NOT NULL DEFAULT 'placed'
);

CREATE TABLE IF NOT EXISTS order_items (
    order_id bigint REFERENCES orders,
    sku      text REFERENCES stock,
    count    bigint NOT NULL CHECK (count > 0),
    PRIMARY KEY (order_id, sku)
);

-- The primary key is a second safeguard: an order leaves each state only once.
CREATE TABLE IF NOT EXISTS transitions (
    order_id   bigint REFERENCES orders,
    from_state text,
    to_state   text NOT NULL,
    PRIMARY KEY (order_id, from_state)
);

CREATE TABLE IF NOT EXISTS charges (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    payment_key text NOT NULL,
    cents       bigint NOT NULL CHECK (cents > 0),
    made_at     timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE IF NOT EXISTS reports (
    period  timestamptz NOT NULL,
    charges bigint NOT NULL,
    cents   bigint NOT NULL
);
