//! The tables, and the way to them from each earlier format.

use tokio_postgres::Client;

use super::failure::Failure;

/// Step `n` takes version `n` to `n + 1`. Steps are only ever added.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE bma_format (version integer NOT NULL);
    INSERT INTO bma_format VALUES (0);
    CREATE TABLE bma_states (
        id bytea PRIMARY KEY, version bigint NOT NULL, holder bytea, state bytea NOT NULL
    ) WITH (fillfactor = 50);
    CREATE INDEX bma_open_states ON bma_states (holder) WHERE holder IS NOT NULL;
    CREATE TABLE bma_entries (
        id bytea NOT NULL, position bigint NOT NULL, key bytea, json bytea NOT NULL,
        PRIMARY KEY (id, position)
    );
    CREATE UNIQUE INDEX bma_entry_keys ON bma_entries (key, id) WHERE key IS NOT NULL",
    "
    ALTER TABLE bma_states ADD COLUMN active_at bigint DEFAULT extract(epoch FROM now()) * 1000000;
    ALTER TABLE bma_states ALTER COLUMN active_at DROP DEFAULT;
    DELETE FROM bma_states WHERE substr(id, 1, 6) = 'input:' AND state = 'null';
    UPDATE bma_states SET active_at = NULL WHERE substr(id, 1, 8) <> 'session:';
    CREATE INDEX bma_active_states ON bma_states (active_at, id) WHERE active_at IS NOT NULL;
    CREATE TABLE bma_processes (id bigint PRIMARY KEY, public_key bytea NOT NULL)",
    // States are written in a form that format 2 lacks. That format left a trigger for format 1.
    "DROP FUNCTION IF EXISTS bma_note_activity CASCADE",
    // A reader goes by the state itself, so a session with an open turn can stand in both lists.
    //
    // A change's `serial` is drawn before its commit, so a lower one can appear after a higher. Readers
    // therefore give out the positions, to what has been committed, under a lock that no commit takes.
    // It is a function so that the update sees what the lock's last holder has done.
    "
    CREATE TABLE bma_listings (
        id bytea NOT NULL, list text COLLATE \"C\" NOT NULL, rank bigint NOT NULL, PRIMARY KEY (id, list)
    );
    INSERT INTO bma_listings SELECT id, 'created', coalesce(substring(
        encode(state, 'escape') FROM '\"created_at\":([0-9]{1,18}),\"active_at\":[0-9]+}$'
    )::bigint, 0) FROM bma_states WHERE active_at > 0;
    INSERT INTO bma_listings SELECT id, unnest(ARRAY['running', 'waiting']), active_at FROM bma_states
    WHERE active_at > 0 AND holder IS NOT NULL;
    CREATE INDEX bma_ranked_listings ON bma_listings (list, rank, id);
    CREATE TABLE bma_changes (
        serial bigint GENERATED ALWAYS AS IDENTITY, position bigint, json bytea NOT NULL
    );
    CREATE UNIQUE INDEX bma_new_changes ON bma_changes (serial) WHERE position IS NULL;
    CREATE UNIQUE INDEX bma_placed_changes ON bma_changes (position) WHERE position IS NOT NULL;
    ALTER TABLE bma_changes REPLICA IDENTITY FULL;
    CREATE FUNCTION bma_place_changes() RETURNS void VOLATILE LANGUAGE sql AS $$
        SELECT pg_advisory_xact_lock(1112359283, 9);
        UPDATE bma_changes SET position = new.number + coalesce((SELECT max(position) FROM bma_changes), 0)
        FROM (
            SELECT serial, row_number() OVER (ORDER BY serial) AS number FROM bma_changes
            WHERE position IS NULL ORDER BY serial LIMIT 10000
        ) AS new
        WHERE bma_changes.serial = new.serial AND bma_changes.position IS NULL
    $$",
];

const MIGRATION_LOCK: i64 = i64::from_be_bytes(*b"BMAstore");

pub(super) async fn migrate(client: &mut Client) -> Result<(), Failure> {
    let change = client.transaction().await?;
    change.batch_execute("SET LOCAL lock_timeout = 0; SET LOCAL statement_timeout = 0").await?;
    change.execute("SELECT pg_advisory_xact_lock($1)", &[&MIGRATION_LOCK]).await?;
    let count = "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()
                 AND tablename IN ('bma_format', 'bma_states', 'bma_entries')";
    let stored: Option<i32> = match change.query_one(count, &[]).await?.try_get(0)? {
        0_i64 => Some(0),
        3 => {
            let row = change.query_one("SELECT version FROM bma_format", &[]).await;
            row.and_then(|row| row.try_get(0)).ok()
        }
        _ => None,
    };
    let Some(version) = stored.and_then(|version| usize::try_from(version).ok()) else {
        return Err(Failure::new("its bma_ tables are incomplete, or belong to something else"));
    };
    let Some(steps) = MIGRATIONS.get(version..) else {
        let latest = MIGRATIONS.len();
        return Err(Failure::new(format!(
            "its format {version} is newer than this release's {latest}"
        )));
    };
    for step in steps {
        change
            .batch_execute(&format!("{step}; UPDATE bma_format SET version = version + 1"))
            .await?;
    }
    Ok(change.commit().await?)
}
