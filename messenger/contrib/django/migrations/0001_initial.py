from django.db import migrations, models


class Migration(migrations.Migration):  # type: ignore[misc]
    initial = True

    operations = [  # noqa: RUF012
        migrations.CreateModel(
            name="InboxRow",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("expires_at", models.BigIntegerField()),
                ("additions", models.BinaryField(null=True)),
            ],
            options={
                "db_table": "messenger_inbox",
                "default_permissions": (),
                "indexes": [models.Index(fields=["expires_at"], name="messenger_inbox_expiry")],
            },
        ),
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("app", models.CharField(max_length=190)),
                ("transport", models.CharField(max_length=190)),
                ("created_at", models.BigIntegerField()),
                ("available_at", models.BigIntegerField()),
                ("attempts", models.IntegerField()),
                ("error", models.TextField(null=True)),
                ("plan", models.BinaryField()),
            ],
            options={
                "db_table": "messenger_outbox",
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["app", "transport", "available_at", "id"],
                        name="messenger_outbox_order",
                    )
                ],
            },
        ),
    ]
