"""Mail, through a real worker to a local SMTP server."""

import email
import email.policy
import socket
import ssl
from email.mime.image import MIMEImage
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

import pytest
import trustme
from pydantic import ValidationError

from messenger import Bus, ConfigurationError, Unrecoverable
from messenger.mail import Attachment, Mailer, SendEmail
from messenger.mail.django import from_django
from support.postbox import Postbox

pytestmark = pytest.mark.filterwarnings("ignore:Requiring AUTH", "ignore:Session.login_data")

ADA, BOB, EVE = "ada@example.com", "bob@example.com", "eve@example.com"
BINARY = bytes(range(256))


@pytest.fixture
def postbox():
    started = []

    def start(*arguments, **options):
        started.append(Postbox(*arguments, **options))
        started[-1].start()
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def send(make_bus):
    """Queues an e-mail, runs a worker, and gives what it parked."""

    def send(dsn, message=None, **fields):
        bus = make_bus(Mailer(dsn), routing={})
        bus.dispatch(message or SendEmail(**{"to": ADA, **fields}), transport="async")
        bus.consume(stop_when_empty=True, time_limit=60)
        return bus.failed.show()

    return send


@pytest.fixture
def deliver(postbox, send):
    def deliver(message=None, **fields):
        server = postbox()
        assert send(server.dsn(), message, **fields) == []
        [envelope] = server.accepted
        assert max(map(len, envelope.content.split(b"\r\n"))) <= 998
        assert b"\n" not in envelope.content.replace(b"\r\n", b"")
        return envelope

    return deliver


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context, f"cacert={tmp_path}/ca.pem"


def types(message):
    return [part.get_content_type() for part in message.walk()]


def test_an_email_arrives_with_all_its_parts(deliver, tmp_path):
    (tmp_path / "Maße.pdf").write_bytes(BINARY)
    text = f"Grüße\n.\nFrom here {'x' * 2000}\n"
    got = deliver(
        cc=["Bob <bob@example.com>", ADA],
        bcc=EVE,
        reply_to="help@example.com",
        subject="Receipt",
        text=text,
        html='<img src="cid:logo">',
        attachments=[
            Attachment.from_path(tmp_path / "Maße.pdf"),
            Attachment(filename='a "b".csv', content="é,1"),
            Attachment(filename="logo.png", content=b"png", content_id="logo"),
        ],
        headers={"X-Order": "7"},
    )
    assert (got.mail_from, got.rcpt_tos) == ("shop+mail@example.com", [ADA, BOB, EVE])
    assert b"eve" not in got.content.partition(b"Content-Type")[0]
    assert "Bcc" not in got.parsed
    shown = [got.parsed[name] for name in ("To", "Cc", "Reply-To", "Subject", "X-Order")]
    assert shown == [ADA, f"Bob <{BOB}>, {ADA}", "help@example.com", "Receipt", "7"]
    mixed, related, alternative, plain, html, logo, pdf, csv = got.parsed.walk()
    subtypes = [part.get_content_subtype() for part in (mixed, related, alternative)]
    assert subtypes == ["mixed", "related", "alternative"]
    assert (plain.get_content(), html.get_content()) == (text, '<img src="cid:logo">')
    assert (logo["Content-ID"], logo.get_content_type()) == ("<logo>", "image/png")
    assert (pdf.get_filename(), pdf.get_content()) == ("Maße.pdf", BINARY)
    assert (csv.get_filename(), csv.get_content()) == ('a "b".csv', "é,1")


def test_names_subjects_and_domains_need_not_be_ascii(deliver):
    subject = "Ваш заказ 🎉 " * 20 + "!"
    got = deliver(to='"Müller, Zoë" <zoe@straße.example>', subject=subject)
    assert got.content.isascii()
    assert got.rcpt_tos == ["zoe@xn--strae-oqa.example"]
    assert [each.display_name for each in got.parsed["To"].addresses] == ["Müller, Zoë"]
    assert got.parsed["Subject"] == subject


def test_a_non_ascii_mailbox_needs_a_server_that_takes_one(deliver, postbox, send):
    assert deliver(to="zoë@example.com").rcpt_tos == ["zoë@example.com"]
    [parked] = send(postbox(enable_SMTPUTF8=False).dsn(), to="zoë@example.com")
    assert "SMTPUTF8" in parked.error


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n", "\x0b", "\x85", "\u2028"])
def test_a_line_break_is_refused_wherever_it_could_start_a_header(line_break):
    text = f"{ADA}{line_break}X-Added: 1"
    addresses = ("to", "cc", "bcc", "sender", "reply_to", "return_path", "deliver_to")
    headers = [{"headers": {"X-Note": text}}, {"headers": {f"X-Note{line_break}": "1"}}]
    for fields in [*({name: text} for name in (*addresses, "subject")), *headers]:
        with pytest.raises(ValidationError, match="line break"):
            SendEmail(**{"to": ADA, **fields})
    for fields in [*({n: text} for n in ("filename", "content_type", "content_id")), *headers]:
        with pytest.raises(ValidationError, match="line break"):
            Attachment(content=b"", **fields)


def test_an_encoded_line_break_stays_text(deliver):
    text = "=?utf-8?q?hi=0D=0AX-Added:_1?="
    got = deliver(
        subject=text, headers={"X-Note": text}, attachments=Attachment(content=b"", filename=text)
    )
    assert b"\nX-Added" not in got.content
    assert got.parsed["Subject"] == text
    with pytest.raises(ValidationError):
        SendEmail(to=f"{text} <{ADA}>")


def test_a_copy_that_skipped_validation_is_not_sent(postbox):
    server = postbox()
    copy = SendEmail(to=ADA).model_copy(update={"subject": "hi\r\nX-Added: 1"})
    with pytest.raises(ValidationError, match="line break"):
        Bus([Mailer(server.dsn())]).handle(copy)
    assert server.offered == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"to": []}, "needs a recipient"),
        *(({"to": text}, "not one e-mail") for text in ("", "ada", "ada@", f"{ADA}, {BOB}")),
        ({"headers": {"BCC": EVE}}, "set bcc instead"),
        ({"subjet": "Hi"}, "Did you mean 'subject'"),
    ],
)
def test_a_mistake_is_refused_as_the_message_is_built(fields, expected):
    with pytest.raises(ValidationError, match=expected):
        SendEmail(**{"to": ADA, **fields})


def test_a_field_from_a_newer_producer_is_ignored():
    assert SendEmail.model_validate_json(f'{{"to": "{ADA}", "new": 1}}') == SendEmail(to=[ADA])


def test_a_temporary_refusal_is_retried_under_one_message_id(postbox, send):
    server = postbox({ADA: ["450 Greylisted"], "DATA": ["451 Later"]})
    assert send(server.dsn()) == send(server.dsn()) == []
    first, retried, another = (each.parsed["Message-ID"] for each in server.offered)
    assert first == retried != another
    assert server.reached == [ADA, ADA]


@pytest.mark.parametrize("step", [ADA, "DATA"])
def test_a_permanent_refusal_is_parked_at_once(postbox, send, step):
    [parked] = send(postbox({step: ["550 No thanks"]}).dsn())
    assert (parked.attempts, parked.type) == (1, "messenger.send_email")
    assert "550 No thanks" in parked.error


@pytest.mark.parametrize("listens", [False, True])
def test_a_server_that_is_down_or_silent_is_retried(send, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        dsn = f"smtp://127.0.0.1:{server.getsockname()[1]}?timeout=50ms"
        [parked] = send(dsn, sender=BOB)
    assert parked.attempts == 4
    assert ("timed out" if listens else "refused") in parked.error


@pytest.mark.parametrize("accepted", [[ADA], []])
def test_each_recipient_meets_its_own_fate(postbox, make_bus, any_dsn, accepted):
    server = postbox({BOB: ["452 Full"] * 2, EVE: ["550 Unknown"] * 2})
    bus = make_bus(Mailer(server.dsn()), dsn=any_dsn, routing={})
    bus.dispatch(SendEmail(to=[*accepted, BOB], bcc=EVE, text="Hi"), transport="async")
    bus.consume(stop_when_empty=True, time_limit=60)
    assert server.reached == [*accepted, BOB]
    [parked] = bus.failed.show()
    assert f"{EVE} (550 Unknown)" in parked.error

    bus.failed.retry(parked.id)
    bus.consume(stop_when_empty=True, time_limit=60)
    assert server.reached == [*accepted, BOB, EVE]
    assert len({each.content for each in server.accepted}) == 1


def test_a_server_that_hangs_up_among_the_recipients_loses_none(postbox, send):
    server = postbox({BOB: ["421 Closing"]})
    assert send(server.dsn(), to=[ADA, BOB, EVE]) == []
    assert server.reached == [ADA, BOB, EVE]


def test_a_failed_goodbye_does_not_send_it_again(postbox, send):
    server = postbox({"QUIT": [True]})
    assert send(server.dsn()) == []
    assert server.reached == [ADA]


def test_inline_the_caller_learns_who_was_refused(postbox):
    server = postbox({BOB: ["450 Busy"]})
    with pytest.raises(Unrecoverable, match=r"bob@example.com \(450 Busy\). The other"):
        Bus([Mailer(server.dsn())]).dispatch(SendEmail(to=[ADA, BOB]))
    assert server.reached == [ADA]


def test_with_no_sender_it_is_parked(postbox, send):
    [parked] = send(f"smtp://127.0.0.1:{postbox().port}")
    assert "no sender" in parked.error


@pytest.mark.parametrize(("scheme", "option"), [("smtp", "tls_context"), ("smtps", "ssl_context")])
def test_a_password_goes_over_tls_to_a_trusted_server_only(postbox, send, tls, scheme, option):
    context, cacert = tls
    server = postbox(**{option: context}, auth_require_tls=False)
    start = f"{scheme}://me@example.com:p%40ss@127.0.0.1"
    [parked] = send(server.dsn(start=start))
    assert "not trusted" in parked.error
    assert server.logins == []
    assert send(server.dsn(cacert, start)) == []
    assert server.logins == [("me@example.com", "p@ss", True)]


def test_with_no_tls_a_password_goes_to_loopback_only(postbox, send, monkeypatch):
    server = postbox(auth_require_tls=False)
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    for dsn in (server.dsn(start="smtp://me:secret@mail.test"), server.dsn("starttls=required")):
        [parked] = send(dsn)
        assert "does not offer STARTTLS" in parked.error
    assert server.logins == server.offered == []
    assert send(server.dsn(start="smtp://me:sécret@localhost")) == []
    assert server.logins == [("me", "sécret", False)]


def test_a_wrong_password_is_parked_and_never_shown(postbox, send, caplog):
    dsn = postbox(auth_require_tls=False).dsn(start="smtp://me:wrong-secret@127.0.0.1")
    caplog.set_level("DEBUG", "messenger")
    [parked] = send(dsn)
    assert (parked.attempts, "535" in parked.error) == (1, True)
    logged = "".join(r.getMessage() for r in caplog.records if r.name.startswith("messenger"))
    assert "wrong-secret" not in parked.error + parked.traceback + repr(Mailer(dsn)) + logged


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("localhost", "not a DSN"),
        ("http://me:secret@mail.test", "smtp:// or smtps://"),
        ("smtp://", "one host"),
        ("smtp://me:secret/1@mail.test", "Percent-encode"),
        ("smtp://secret@mail.test", "both a user and a password"),
        ("smtp://me:secret@mail.test?from=shop", "`from`"),
        ("smtp://me:secret@mail.test?timeot=1", "Did you mean 'timeout'"),
        ("smtp://me:secret@mail.test?cacert=missing.pem", "cannot read cacert"),
        ("smtp://me:secret@mail.test?starttls=never", "in the clear"),
    ],
)
def test_a_bad_dsn_is_refused_at_once(dsn, expected):
    with pytest.raises(ConfigurationError, match=expected) as raised:
        Mailer(dsn)
    assert "secret" not in str(raised.value)


def test_the_mailer_setting_is_all_that_a_worker_needs(project, postbox, tls):
    context, _ = tls
    server = postbox(tls_context=context)
    (project.root / ".env").write_text(f"MAILER={server.dsn('starttls=required&cacert=ca.pem')}")
    routing = {"messenger.send_email": "async"}
    project.configure("sqlite:///queue.db", handlers=[], routing=routing, mailer="${MAILER}")
    project.run("dispatch", "messenger.send_email", f'{{"to": "{ADA}", "subject": "Hi"}}')
    assert server.accepted == []
    project.run("consume", "--stop-when-empty")
    [got] = server.accepted
    assert (got.rcpt_tos, got.parsed["Subject"]) == ([ADA], "Hi")


def test_a_bad_mailer_setting_names_its_line_and_not_its_password(project):
    project.file.write_text("name: shop\nmailer: http://me:secret@mail.test\n")
    error = project.error("debug")
    assert "line 2: mailer:" in error
    assert "secret" not in error


@pytest.fixture
def django_mail(monkeypatch):
    """Django's classes, with settings that no other test sees."""
    from django.conf import global_settings
    from django.core import mail

    monkeypatch.setattr("django.core.mail.message.settings", global_settings)
    return mail


def leaves(message):
    return [
        (part.get_content_type(), part.get_filename(), part["Content-ID"], part.get_content())
        for part in message.walk()
        if not part.is_multipart()
    ]


def test_a_django_email_arrives_as_django_would_send_it(django_mail, deliver):
    original = django_mail.EmailMultiAlternatives(
        "Grüße",
        "Tëxt",
        "Shöp <shop@example.com>",
        [ADA, ""],
        cc=[BOB],
        bcc=[EVE],
        reply_to=[BOB],
        headers={"X-Note": "é " * 60 + "!", "Message-ID": "<7@example.com>"},
    )
    original.attach_alternative("BEGIN:VCALENDAR", "text/calendar")
    original.attach_alternative("<p>é</p>", "text/html")
    logo = MIMEImage(BINARY, "png")
    logo["Content-ID"], logo["X-Attachment-Id"] = "<logo>", "1"
    original.attach(logo)
    original.attach("Maße.pdf", BINARY)
    original.attach("notes.txt", "é")
    original.attach("old.eml", django_mail.EmailMessage("Old", "Ölder", to=[BOB]), "message/rfc822")
    original.attach(MIMEMultipart("parallel", None, [MIMEText("é", "plain", "latin-1")]))

    converted = from_django(original)
    assert (converted.text.strip(), converted.html.strip()) == ("Tëxt", "<p>é</p>")
    got = deliver(converted)
    expected = email.message_from_bytes(original.message().as_bytes(), policy=email.policy.default)
    assert leaves(got.parsed) == leaves(expected)
    assert set(types(expected)) <= set(types(got.parsed))
    for name in ("Subject", "From", "Cc", "Reply-To", "X-Note", "Message-ID"):
        assert got.parsed[name] == expected[name].strip()
    assert b"X-Attachment-Id: 1" in got.content
    assert got.rcpt_tos == [ADA, BOB, EVE]
    assert "Bcc" not in got.parsed


def test_djangos_headers_change_what_shows_and_not_where_it_goes(django_mail, deliver):
    headers = {"From": "news@example.com", "To": "List <list@example.com>"}
    original = django_mail.EmailMessage("Hi", "<p>Hi</p>", BOB, [ADA], headers=headers)
    original.content_subtype = "html"
    got = deliver(from_django(original))
    assert (got.mail_from, got.rcpt_tos) == (BOB, [ADA])
    assert [got.parsed[name] for name in ("From", "To")] == [headers["From"], headers["To"]]
    assert "Bcc" not in got.parsed
    assert types(got.parsed) == ["text/html"]


def test_an_unusual_django_structure_is_kept_whole(django_mail, deliver):
    class Report(django_mail.EmailMessage):
        def message(self, **options):
            root = super().message(**options)
            root.set_type("multipart/report")
            return root

    original = Report("Hi", "Tëxt", BOB, [ADA], attachments=[("a.bin", BINARY)])
    got = deliver(from_django(original)).parsed
    assert types(got) == ["multipart/report", "text/plain", "application/octet-stream"]
    assert [leaf[-1] for leaf in leaves(got)] == ["Tëxt\n", BINARY]


def test_a_fake_bus_sends_no_mail(postbox, make_bus):
    server = postbox()
    bus = make_bus(mailer=server.dsn())
    with bus.fake() as fake:
        bus.dispatch(SendEmail(to=ADA, text="Hello"))
        bus.handle(SendEmail(to=BOB, text="Hello"))
        assert fake.drain().handled == 1
        fake.assert_dispatched(SendEmail, times=2)
    bus.handle(SendEmail(to=EVE, text="Hello"))
    assert server.reached == [EVE]
