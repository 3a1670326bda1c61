"""A Celery application. Its tasks note each run in a file."""

import json
import os
import time
from pathlib import Path

from celery import Celery


def celery_app(url, queue):
    app = Celery(broker=url, set_as_current=False)
    app.conf.update(task_default_queue=queue, worker_enable_remote_control=False)
    app.conf.broker_transport_options = {"confirm_publish": True}
    return app


app = celery_app(os.environ.get("CELERY_URL"), os.environ.get("CELERY_QUEUE"))


@app.task(name="billing.charge", bind=True)
def charge(task, order_id, note=""):
    request = task.request
    run = {"order_id": order_id, "note": note, "time": time.time()}
    run |= {name: getattr(request, name) for name in ("id", "root_id", "parent_id", "retries")}
    with Path(os.environ["CELERY_RUNS"]).open("a") as file:
        file.write(json.dumps(run) + "\n")
    if note == "fails once" and not request.retries:
        raise task.retry(countdown=0)
