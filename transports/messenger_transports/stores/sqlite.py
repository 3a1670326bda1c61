"""`sqlite:///` as a store, for the processes of one machine."""

from messenger.transport import TransportConfig
from messenger_transports.sql.sqlite import SqliteDatabase, database_file
from messenger_transports.sql.transport import SqlOptions
from messenger_transports.stores.sql import SqlStore, StoreDialect

_DIALECT = StoreDialect(
    create=(
        """CREATE TABLE IF NOT EXISTS {table} (
    name BLOB NOT NULL PRIMARY KEY,
    content BLOB NOT NULL,
    expires_at INTEGER NOT NULL
)""",
        "CREATE INDEX IF NOT EXISTS {table}_expiry ON {table} (expires_at)",
    ),
    add=(
        "CAST(CAST(content AS INTEGER) + ? AS BLOB)",
        "length(content) <= 18 AND CAST(CAST(content AS INTEGER) AS BLOB) = content",
    ),
)


class SqliteStore(SqlStore):
    def __init__(self, config: TransportConfig) -> None:
        database = SqliteDatabase(database_file(config))
        super().__init__(config.app_name or "", config.parse(SqlOptions), database, _DIALECT)
