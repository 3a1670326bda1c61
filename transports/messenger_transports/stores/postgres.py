"""`postgresql://` as a store."""

from messenger.transport import TransportConfig
from messenger_transports.sql.postgres import PostgresDatabase, PostgresOptions
from messenger_transports.stores.sql import SqlStore, StoreDialect

_DIALECT = StoreDialect(
    create=(
        """CREATE TABLE IF NOT EXISTS {table} (
    name BYTEA PRIMARY KEY,
    content BYTEA NOT NULL,
    expires_at BIGINT NOT NULL
)""",
        "CREATE INDEX IF NOT EXISTS {table}_expiry ON {table} (expires_at)",
    ),
    add=(
        "decode((encode(content, 'escape')::bigint + ?)::text, 'escape')",
        "encode(content, 'escape') ~ '^-{0,1}[0-9]{1,18}$'",
    ),
)


class PostgresStore(SqlStore):
    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(PostgresOptions)
        database = PostgresDatabase(config, options)
        super().__init__(config.require_app_name(), options, database, _DIALECT)
