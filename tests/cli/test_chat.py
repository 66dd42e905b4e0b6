import os
import pty
import select
import signal
import subprocess

from openai import OpenAI

from tests.support.mesh import RADIXMESH, ROOT
from tests.support.ports import free_ports

GREEDY = ["--temperature", "0", "--max-tokens", "6"]


def answer_to(mesh, *turns):
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    with OpenAI(base_url=f"{mesh.url}/v1", api_key="none") as client:
        completion = client.chat.completions.create(
            model=client.models.list().data[0].id, messages=messages, temperature=0, max_tokens=6
        )
    return completion.choices[0].message.content


def test_chat_keeps_and_clears_its_history(radixmesh, smollm2_mesh):
    system, first, second = "Be brief.", "My name is Ada.", "What is my name?"
    script = f"\ufeff{first}\r\n\r\n{second}\r\n/clear\r\n{second}\r\n/exit\r\n{first}\r\n"
    result = radixmesh("chat", "--url", smollm2_mesh.url, "--system", system, *GREEDY, input=script)
    greeting = answer_to(smollm2_mesh, system, first)
    remembered = answer_to(smollm2_mesh, system, first, greeting, second)
    forgotten = answer_to(smollm2_mesh, system, second)
    assert remembered != forgotten
    assert (result.returncode, result.stdout) == (0, f"{greeting}\n{remembered}\n{forgotten}\n")


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(smollm2_mesh):
    ours, theirs = pty.openpty()

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)

    command = [*RADIXMESH, "chat", "--url", smollm2_mesh.url, "--temperature", "0"]
    chat = subprocess.Popen(command, cwd=ROOT, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        read_until(b"> ")
        os.write(ours, b"Write a long story about a lighthouse.\n")
        read_until(b" the ")
        chat.send_signal(signal.SIGINT)
        read_until(b"> ")
        os.write(ours, b"/exit\n")
        assert chat.wait(30) == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)


def test_a_refused_message_fails_a_script(radixmesh, smollm2_mesh):
    result = radixmesh("chat", "--url", smollm2_mesh.url, input="word " * 9000)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "400" in message
    assert "8192" in message


def test_no_server(radixmesh):
    result = radixmesh("chat", "--url", f"http://127.0.0.1:{free_ports(1)[0]}")
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "radixmesh serve" in message
