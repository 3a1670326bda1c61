"""Each step reads what the one before has left in the episode's folder."""

import json
import math
import os
import wave
from array import array
from pathlib import Path

from messenger import Chain, Context, Message, Unrecoverable, handler

RATE = 8000
LOUDEST = 30_000


class Episode(Message):
    folder: Path


class Download(Episode, name="podcast.download"):
    pass


class Normalize(Episode, name="podcast.normalize"):
    pass


class DrawWaveform(Episode, name="podcast.draw_waveform"):
    pass


class Publish(Episode, name="podcast.publish"):
    title: str


class TellHost(Message, name="podcast.tell_host"):
    title: str


def release(title: str, folder: Path) -> Chain:
    steps = [
        Download(folder=folder),
        Normalize(folder=folder),
        DrawWaveform(folder=folder),
        Publish(folder=folder, title=title),
    ]
    return Chain(steps, catch=TellHost(title=title))


@handler
def download(step: Download, context: Context) -> None:
    """Stands in for a studio's server that drops the first connection."""
    if context.attempt == 1:
        print("1. The download broke off, and will be retried.")
        raise ConnectionError("The studio hung up.")
    tone = (4000 * math.sin(n / 3) * math.sin(n / 2500) for n in range(2 * RATE))
    _write(step.folder / "raw.wav", array("h", map(round, tone)))
    print("1. Downloaded.")


@handler
def normalize(step: Normalize) -> None:
    samples = _read(step.folder / "raw.wav")
    gain = LOUDEST / max(map(abs, samples))
    _write(step.folder / "episode.wav", array("h", (round(each * gain) for each in samples)))
    print(f"2. Made {gain:.1f} times as loud.")


@handler
def draw_waveform(step: DrawWaveform) -> None:
    if os.environ.get("DISK") == "full":
        raise Unrecoverable("The disk is full.")
    samples = _read(step.folder / "episode.wav")
    peaks = [max(samples[start : start + 500]) for start in range(0, len(samples), 500)]
    waveform = "".join("._-=+*#"[peak * 6 // LOUDEST] for peak in peaks)
    (step.folder / "waveform.txt").write_text(waveform)
    print(f"3. Drew {waveform}")


@handler
def publish(step: Publish) -> None:
    entry = {"title": step.title, "waveform": (step.folder / "waveform.txt").read_text()}
    (step.folder / "feed.json").write_text(json.dumps(entry))
    print(f"4. Published {step.title!r}.")


@handler
def tell_host(message: TellHost, context: Context) -> None:
    failure = context.failure
    print(f"To the host: {message.title!r} stopped at {failure.type}. {failure.error}")


def _read(path: Path) -> array:
    with wave.open(str(path)) as sound:
        return array("h", sound.readframes(sound.getnframes()))


def _write(path: Path, samples: array) -> None:
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes(samples)
