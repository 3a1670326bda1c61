"""A local SMTP server."""

import asyncio
import email
import email.policy
import socket

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult


class Postbox(Controller):
    """Refuses a recipient, "DATA" or "QUIT" with each of its `replies` in turn, then accepts."""

    def __init__(self, replies=None, **options):
        self.replies = {key: iter(script) for key, script in (replies or {}).items()}
        self.offered, self.accepted, self.logins = [], [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        options |= {"authenticator": self.authenticate, "server_hostname": "postbox"}
        super().__init__(self, "127.0.0.1", port, ready_timeout=60, **options)

    def _create_server(self):  # On a socket that is already ours, so no other test can take it.
        return self.loop.create_server(
            self._factory_invoker, sock=self._listener, ssl=self.ssl_context
        )

    def dsn(self, query="", start="smtp://127.0.0.1"):
        return f"{start}:{self.port}?from=shop+mail@example.com&local_domain=test&{query}"

    def reply(self, key):
        return next(self.replies.get(key, iter(())), None)

    def authenticate(self, server, session, envelope, mechanism, login):
        is_secure = server.transport.get_extra_info("ssl_object") is not None
        self.logins.append((login.login.decode(), login.password.decode(), is_secure))
        return AuthResult(success=login.password != b"wrong-secret", handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if not (refusal := self.reply(address)):
            envelope.rcpt_tos.append(address)
        return refusal or "250 OK"

    async def handle_DATA(self, server, session, envelope):
        envelope.parsed = email.message_from_bytes(
            envelope.content.replace(b"\r\n", b"\n"), policy=email.policy.default
        )
        self.offered.append(envelope)
        if not (refusal := self.reply("DATA")):
            self.accepted.append(envelope)
        return refusal or "250 OK"

    async def handle_QUIT(self, server, session, envelope):
        if self.reply("QUIT"):
            server.transport.abort()
            await asyncio.sleep(0)
        return "221 Bye"

    @property
    def reached(self):
        return sorted(address for each in self.accepted for address in each.rcpt_tos)
