"""The outbox and inbox tables, so that Django migrates and flushes them with its own."""

from django.db import models


class OutboxRow(models.Model):  # type: ignore[misc]
    id = models.BigAutoField(primary_key=True)
    app = models.CharField(max_length=190)
    transport = models.CharField(max_length=190)
    created_at = models.BigIntegerField()
    available_at = models.BigIntegerField()
    attempts = models.IntegerField()
    error = models.TextField(null=True)
    plan = models.BinaryField()

    class Meta:
        db_table = "messenger_outbox"
        default_permissions = ()
        indexes = (
            models.Index(
                fields=["app", "transport", "available_at", "id"], name="messenger_outbox_order"
            ),
        )


class InboxRow(models.Model):  # type: ignore[misc]
    id = models.CharField(primary_key=True, max_length=32)
    expires_at = models.BigIntegerField()
    additions = models.BinaryField(null=True)

    class Meta:
        db_table = "messenger_inbox"
        default_permissions = ()
        indexes = (models.Index(fields=["expires_at"], name="messenger_inbox_expiry"),)
