"""`mysql://` as a store."""

from messenger.transport import TransportConfig
from messenger_transports.sql.mysql import MysqlDatabase, MysqlOptions
from messenger_transports.stores.sql import SqlStore, StoreDialect

_DIALECT = StoreDialect(
    create=(
        """CREATE TABLE IF NOT EXISTS {table} (
    name VARBINARY(2048) PRIMARY KEY,
    content LONGBLOB NOT NULL,
    expires_at BIGINT NOT NULL,
    INDEX {table}_expiry (expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC""",
    ),
    overwrite="ON DUPLICATE KEY UPDATE content = VALUES(content), expires_at = VALUES(expires_at)",
    overwrite_expired=(
        "ON DUPLICATE KEY UPDATE content = IF(expires_at <= {now}, VALUES(content), content), "
        "expires_at = IF(expires_at <= {now}, VALUES(expires_at), expires_at)"
    ),
    lock="ON DUPLICATE KEY UPDATE expires_at = expires_at",
    add=(
        "CAST(LAST_INSERT_ID(CAST(content AS UNSIGNED) + ?) AS CHAR)",
        "LENGTH(content) <= 18 AND HEX(content) REGEXP '^(3[0-9])+$'",
    ),
    last_sum="SELECT LAST_INSERT_ID()",
)


class MysqlStore(SqlStore):
    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(MysqlOptions)
        # Otherwise an INSERT that left a live row alone would count as one that wrote it.
        database = MysqlDatabase(config, options, counts_unchanged_rows=False)
        super().__init__(config.require_app_name(), options, database, _DIALECT)
