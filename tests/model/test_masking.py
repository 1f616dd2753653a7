"""What counts as a secret, and what does not. The tokens are made up, and joined here so that no scanner takes them."""

import shlex

import pytest

from pytest_gpucompat.model.findings import Finding
from pytest_gpucompat.model.masking import mask_rows, masked, masked_data
from pytest_gpucompat.model.reports import Row
from pytest_gpucompat.model.words import Outcome
from pytest_gpucompat.processes import failures

BODY = "QmXr7TzLp2VbNc9KdWy4HsJf6GaEu8RtYoPi"
KEY_LINES = f"{BODY}{BODY}\n{BODY[::-1]}\nAb3="
PREFIXES = "hf_ ghp_ ghs_ github_pat_ glpat- sk- sk-proj- sk-ant-api03- xoxb- wandb_v1_ nvapi- AIza eyJ".split()


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("around", ["bad token {}.", "'{}'", "\x1b[31m{}\x1b[0m", "b'one\\n{}'"])
def test_known_tokens(prefix, around):
    assert masked(around.format(prefix + BODY)) == around.format("REDACTED")


@pytest.mark.parametrize(
    "text, secret",
    [
        ("https://me:{}@example.com/simple", "pw"),
        ("https://me@corp.com:{}@example.com/simple", "p@ss"),
        ("s3://me:{}@bucket/file", "ab/cd+ef"),
        ("redis://:{}@example.com:6379", "hunter2"),
        ("git+https://{}@example.com/a.git@v1", "0123abcd"),
        ("cut short: https://me:{}", "hunt"),
        ("https://example.com/a.whl?private_token={}&ref=main#sha256=00ff", "abc"),
        ("with url: /a?X-Amz-Expires=60&X-Amz-Signature={} (Caused by", "00ff"),
        ("https://example.com/a?sv=2024&sig={}", "a%2Bb"),
        ("https://hooks.slack.com/services/{}", "T0/B0/abc"),
        ("{{'Authorization': 'Basic {}'}}", "bWU6cHc="),
        ("sent Bearer {} to", BODY),
        ("id {} was refused", "AKIA" + "ABCDEFGH23456789"),
        ("KeyError: WANDB_API_KEY={} python train.py", "0a" * 20),
        ("wandb login {}", "0a" * 20),
        ("environ({{'DB_PASSWORD': '{}', 'HOME': '/root'}})", "correct horse"),
        ("train.py --hub-token {} --steps 2", "abc123def"),
        ("connect(password={})", "hunter22"),
        ("aws_secret_access_key = {}", BODY + "/x+y"),
        ("-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----", KEY_LINES),
        ("-----BEGIN PRIVATE KEY-----\\n{}\\n-----END PRIVATE KEY-----", KEY_LINES.replace("\n", "\\n")),
        ("-----BEGIN PRIVATE KEY-----\n{}", KEY_LINES),
        ("[...]\n{}\n-----END PRIVATE KEY-----", KEY_LINES),
        ("cut short: {}", "hf_" + BODY[:9]),
    ],
)
def test_secrets_by_their_form(text, secret):
    expected = text.format("REDACTED")
    assert masked(text.format(secret)) == expected == masked(expected)


ORDINARY = f"""
TOKENIZERS_PARALLELISM=false MAX_TOKENS=4096 HF_TOKEN_PATH=/root/token SSH_AUTH_SOCK=/tmp/agent PWD=/work/project
git@github.com:a/b.git git+ssh://git@github.com/a/b.git@0123abc git+https://github.com/a/b@v1 http://node1:8080/a@b
https://example.com/a.whl#sha256={"0a" * 32} docker://ubuntu:jammy@sha256:{"0a" * 32} tcp://node1:29400
undefined symbol: _ZN3c104cuda9SetDeviceEi hf_hub_download hf_transfer disk-full-on-node-0123456789abcdef sk-learn
load(name, token=token, password=args.password, api_key=os.environ["API_KEY"], eos_token="<|endoftext|>")
unexpected token: 'return'; KeyError: 'HF_TOKEN'; cache key: {"0a" * 20}; google-auth==2.35.0; google-auth: 2.35.0
f"https://{{user}}:{{password}}@example.com?token={{token}}" HF_TOKEN=$HF_TOKEN Bearer authentication failed
self.token = first_token2; credentials = '{{}}:{{}}'.format(user, password)
Missing key(s) in state_dict: "layer1.0.conv1.weight"; dispatch key: AutogradCUDA; --token is required; accuracy
"""


def test_ordinary_text_stays(monkeypatch):
    variables = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "4096", "HF_TOKEN_PATH": "/root/token"}
    variables.update(PWD="/work/project", EOS_TOKEN="<|endoftext|>", METRIC_KEY="accuracy", USE_TOKEN="1")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert masked(ORDINARY) == ORDINARY


@pytest.mark.parametrize("name", ["HF_TOKEN", "PGPASSWORD", "my_api_key", "AWS_SECRET_ACCESS_KEY", "OPENAI_KEY"])
def test_the_value_of_a_secret_variable_in_any_spelling_and_however_it_is_cut(monkeypatch, name):
    value = "zebra/7+quartz-9-violin"
    monkeypatch.setenv(name, value)
    assert masked(f"a {value} b zebra%2F7%2Bquartz-9-violin") == "a REDACTED b REDACTED"
    assert masked(f"a {value[:12]}\n[...]\n{value[12:]} b") == "a REDACTED\n[...]\nREDACTED b"


def test_the_password_of_a_url_in_a_variable(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:zebra%2Fquartz@example.com/simple")
    assert masked("login failed for me, zebra/quartz") == "login failed for me, REDACTED"


def test_a_key_marks_its_value():
    assert masked_data({"token": "zebra-quartz", "rack": "zebra-r12"}) == {"token": "REDACTED", "rack": "zebra-r12"}


def test_a_masked_command_keeps_its_words_and_says_what_to_fill_in():
    command = shlex.join(["pip", "install", "https://me:pw@example.com/a.whl?private_token=abc", "--no-deps"])
    row = Row("x", "a", "cpu", Outcome.FAILED, findings=[Finding("abi-mismatch", fix="Reinstall.", commands=[command])])
    mask_rows([row, row])
    (finding,) = row.findings
    url = "https://me:REDACTED@example.com/a.whl?private_token=REDACTED"
    assert shlex.split(finding.commands[0]) == ["pip", "install", url, "--no-deps"]
    assert finding.fix == "Reinstall. Put your own credentials where the commands say REDACTED."


def test_a_token_is_masked_before_a_long_traceback_is_cut():
    tail = " " + "." * (failures._LONGEST_TRACEBACK // 2 - 30)
    result = failures.failure_from(OSError("." * failures._LONGEST_TRACEBACK + f" hf_{BODY}{tail}"))
    assert BODY[-20:] not in repr(result)
