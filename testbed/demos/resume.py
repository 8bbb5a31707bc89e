"""What `scripts/demo-resume` does once it has its virtual environment."""

import http.client
import json
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import click
import yaml

from gateway.local.process import free_port
from testbed.demos.first_request import serving
from testbed.provision import llama_server, small_model

QUESTIONS = (
    "Tell me a short story about a lighthouse.",
    "Write a Python function that sorts a list, with comments.",
    "List five things to see in Paris, numbered from 1.",
    "Explain in French why the sky is blue.",
    "Describe how to make a cup of tea.",
)
MAX_TOKENS = 48
IDLE_SECONDS = 2
UNBATCHED = ("--ubatch-size", "1")


class LlamaServer:
    def __init__(self, flags: Sequence[str]) -> None:
        self._flags = flags
        self.port = free_port()
        self.start()

    def start(self) -> None:
        command = [llama_server(), "-m", small_model(), "--host", "127.0.0.1", "--port", str(self.port)]
        command += ["--threads", "1", "--parallel", "1", "--ctx-size", "512", *self._flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_until_ready(self) -> None:
        while get(self.port, "/health") is None:
            if self.process.poll() is not None:
                raise click.ClickException("llama-server did not start")
            time.sleep(0.05)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Heard:
    """A streamed answer, as its client got it."""

    pieces: list[str] = field(default_factory=list)
    error: str | None = None
    pause: float | None = None  # seconds between the last piece before the splice and the first after it

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@click.command()
@click.option("--trials", type=click.IntRange(1), help="Break this many answers at random points, and report on them.")
@click.option("--seed", default=1, help="For those random points.")
@click.option("--unbatched", is_flag=True, help="Have the servers read a prompt with the arithmetic of writing it.")
def demo_resume(trials: int | None, seed: int, unbatched: bool) -> None:
    """Kill a real llama-server in mid-answer, and watch another finish the answer."""
    with two_servers(UNBATCHED if unbatched else ()) as (port, first):
        if trials:
            measure(port, first, trials, random.Random(seed))
            return
        click.secho(f"\n> {QUESTIONS[0]}", bold=True)

        def kill_in_mid_answer(pieces: list[str]) -> None:
            click.echo(pieces[-1], nl=False)
            if len(pieces) == MAX_TOKENS // 3:
                first.process.kill()
                click.secho(" [kill -9]", fg="red", nl=False)

        heard = ask(port, QUESTIONS[0], kill_in_mid_answer)
        if heard.error or heard.pause is None:
            raise click.ClickException(heard.error or "the answer ended before the server was killed")
        click.echo(f"\n\nThe second server took over in {heard.pause:.2f} s, in the same stream.")


@contextmanager
def two_servers(flags: Sequence[str]) -> Iterator[tuple[int, LlamaServer]]:
    """A gateway's port, and the server that it asks first."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(closing(LlamaServer(flags))) for name in ("first", "second")}
        for server in servers.values():
            server.wait_until_ready()
        port, config = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory())) / "config.yaml"
        upstreams = [
            {"name": name, "type": "llamacpp", "url": f"http://127.0.0.1:{server.port}"}
            for name, server in servers.items()
        ]
        upstreams[0]["timeouts"] = {"idle": IDLE_SECONDS}
        config.write_text(
            yaml.safe_dump({"listen": f"127.0.0.1:{port}", "routing": {"cooldown": 0.2}, "upstreams": upstreams})
        )
        stack.enter_context(serving(config, port))
        yield port, servers["first"]


def measure(port: int, first: LlamaServer, trials: int, chance: random.Random) -> None:
    unbroken = {question: ask(port, question) for question in QUESTIONS}
    results: dict[signal.Signals, list[tuple[Heard, bool]]] = {signal.SIGKILL: [], signal.SIGSTOP: []}
    while (done := sum(map(len, results.values()))) < trials:
        blow, question = list(results)[done % 2], chance.choice(QUESTIONS)
        cut = chance.randrange(1, len(unbroken[question].pieces) - 1)
        heard = ask(port, question, lambda pieces: len(pieces) == cut and first.process.send_signal(blow))  # noqa: B023
        if heard.error or heard.pause is not None:  # otherwise the first server was done already, or was not asked
            results[blow].append((heard, heard.error is None and heard.text == unbroken[question].text))
        first.close()
        first.start()
        first.wait_until_ready()
        while b'state="down",upstream="first"} 1' in (get(port, "/metrics") or b""):
            time.sleep(0.05)
    click.echo(
        "| Blow | Answers | Finished | Equal to the unbroken one | Median pause | Longest |\n|---|--:|--:|--:|--:|--:|"
    )
    for blow, own in results.items():
        pauses = [heard.pause for heard, _ in own if heard.pause is not None] or [float("nan")]
        finished, equal = sum(heard.error is None for heard, _ in own), sum(is_equal for _, is_equal in own)
        median, longest = statistics.median(pauses), max(pauses)
        click.echo(f"| {blow.name} | {len(own)} | {finished} | {equal} | {median:.2f} s | {longest:.2f} s |")


def ask(port: int, question: str, on_piece: Callable[[list[str]], object] = len) -> Heard:
    messages = [{"role": "user", "content": question}]
    body = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS, "stream": True}
    heard, last_piece_at = Heard(), 0.0
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        reply = connection.getresponse()
        if reply.status != 200:
            raise click.ClickException(json.load(reply)["error"]["message"])
        for line in reply:
            if line.startswith(b": x-gateway-resumed"):
                heard.pause = time.monotonic() - last_piece_at
            elif line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    heard.error = chunk["error"]["message"]
                elif piece := chunk["choices"][0]["delta"].get("content"):
                    heard.pieces.append(piece)
                    last_piece_at = time.monotonic()
                    on_piece(heard.pieces)
    return heard


def get(port: int, path: str) -> bytes | None:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.read() if reply.status == 200 else None
    return None


if __name__ == "__main__":
    demo_resume(prog_name="scripts/demo-resume")
