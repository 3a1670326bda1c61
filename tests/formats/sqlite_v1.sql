-- Schema version 1 with headers version 1. Never edit this: every later release must open it.
CREATE TABLE messenger_schema (table_name VARCHAR(190) PRIMARY KEY, version INTEGER NOT NULL);
INSERT INTO messenger_schema VALUES ('messenger_queue', 1);
CREATE TABLE messenger_queue (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    queue TEXT NOT NULL,
    available_at INTEGER NOT NULL DEFAULT 0,
    leased_until INTEGER NOT NULL DEFAULT 0,
    lease_token TEXT NOT NULL DEFAULT '',
    message_id TEXT,
    headers TEXT NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX messenger_queue_order ON messenger_queue (queue, available_at, id);
INSERT INTO messenger_queue (queue, available_at, message_id, headers, body) VALUES
('shop.async', 1000, 'queued', '{"type": "job"}', CAST('{"number":1}' AS BLOB)),
('shop.async', 2000, 'retrying',
 '{"type": "job", "x-messenger": "{\"v\":1,\"attempt\":3,\"since\":1500,\"skip\":[\"0123456789ab\"]}"}',
 CAST('{"number":2}' AS BLOB)),
-- Its one handler, support.jobs.run_job, has already succeeded.
('shop.async', 2500, 'done',
 '{"type": "job", "x-messenger": "{\"v\":1,\"attempt\":2,\"skip\":[\"09f1359d5a2e\"]}"}',
 CAST('{"number":5}' AS BLOB)),
('shop.async', 32503680000000, 'delayed', '{"type": "job"}', CAST('{"number":3}' AS BLOB)),
('shop.async.dlq', 3000, 'parked',
 '{"type": "job", "x-messenger": "{\"v\":1,\"attempt\":4,\"since\":1500}", "x-messenger-failure": "{\"v\":1,\"transport\":\"async\",\"queue\":\"shop.async\",\"attempts\":4,\"failed_at\":\"2027-01-02T12:00:00Z\",\"handlers\":[\"support.jobs.run_job\"],\"error\":\"ValueError: boom\",\"traceback\":\"\"}"}',
 CAST('{"number":4}' AS BLOB));
