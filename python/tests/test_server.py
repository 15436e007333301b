"""`frit serve` on loopback, through the clients that people use."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import check_layer, layer, model, normal
from test_text import SMOLLM, TEXTS, assert_close

sys.path.append(str(Path(__file__).parents[2]))
from scripts.server import request, serving

pytestmark = pytest.mark.torch

FRIT = [sys.executable, "-m", "frit"]
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
GRAPHS = {
    "words": "g (string[N] a, string[N] b) => (string[N] y) { y = StringConcat(a, b) }",
    "lookup": "g (int64[N] x) => (float[N] y) <float[3] table = {5, 6, 7}> { y = Gather(table, x) }",
    "centered": "g (float[N] x) => (float[N] y) { mean = ReduceMean(x) y = Sub(x, mean) }",
}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    onnx.save(layer(), folder / "layer.onnx")
    for name, text in GRAPHS.items():
        (folder / f"{name}.onnx").write_bytes(model(text))
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def server(graphs):
    with serving(
        FRIT, f"chat=hf:{SMOLLM}", f"hf:{MINILM}", f"rank=hf:{RERANKER}", *graphs, "--client-timeout", 3
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    import openai

    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def call(server, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    response = connection.getresponse()
    assert not any(name.lower().startswith("access-control") for name, _ in response.getheaders())
    return response.status, response.read().decode()


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_embeddings_and_reranking_equal_sentence_transformers(server, client):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = TEXTS + [f"text {number} " * number for number in range(1, 40, 2)]
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    response = client.embeddings.create(model=MINILM, input=texts)
    assert_close([item.embedding for item in response.data], expected)
    assert response.usage.prompt_tokens > 800
    with ThreadPoolExecutor(16) as pool:
        alone = pool.map(
            lambda text: client.embeddings.create(model=MINILM, input=text, encoding_format="float"), texts
        )
        assert_close([response.data[0].embedding for response in alone], expected)
    short = client.embeddings.create(model=MINILM, input=texts[0], dimensions=7).data[0].embedding
    assert_close(short, expected[0, :7] / np.linalg.norm(expected[0, :7]))

    query, documents = "Where did the cat sit?", ["Dogs bark.", "The cat sat on the mat.", "A cat is an animal."]
    scores = CrossEncoder(RERANKER, device="cpu").predict([(query, document) for document in documents])
    results = json.loads(
        call(server, "/v1/rerank", {"model": "rank", "query": query, "documents": documents, "top_n": 2})[1]
    )["results"]
    assert [result["index"] for result in results] == [1, 2]
    assert_close([result["relevance_score"] for result in results], scores[1:])


def test_eight_chats_at_once_equal_the_command(server, client):
    questions = [f"Name {count} fruits." + " Please." * count for count in range(1, 9)]

    def chat(question):
        options = {"model": "chat", "messages": user(question), "temperature": 0, "max_tokens": 12}
        if len(question) % 16 < 8:
            return client.chat.completions.create(**options).choices[0].message.content
        *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
        assert last.usage.completion_tokens == len(chunks) and chunks[-1].choices[0].finish_reason
        return "".join(chunk.choices[0].delta.content for chunk in chunks)

    def generate(question):
        words = [
            *FRIT,
            "generate",
            f"hf:{SMOLLM}",
            question,
            "--temperature",
            "0",
            "--max-tokens",
            "12",
            "--json",
            "--threads",
            "1",
        ]
        return json.loads(subprocess.run(words, check=True, capture_output=True).stdout)["text"]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(chat, questions))
    assert server.metric('frit_batch_size_sum{model="chat"}') > 2 * server.metric('frit_batch_size_count{model="chat"}')
    with ThreadPoolExecutor(2) as pool:
        assert answers == list(pool.map(generate, questions))
    again = client.chat.completions.create(model="chat", messages=user(questions[-1]), max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens == 32
    assert "fruits" not in server.log.read_text()


def test_completions_scores_schemas_and_tools(client):
    assert {"chat", MINILM, "layer"} <= {model.id for model in client.models.list()}
    done = client.completions.create(
        model="chat", prompt=["1, 2, 3,", "a, b, c,"], stop=["6", "f"], logprobs=2, temperature=0
    )
    assert [(choice.text, choice.finish_reason) for choice in done.choices] == [
        (" 4, 5, ", "stop"),
        (" d, e, ", "stop"),
    ]
    assert done.choices[0].logprobs.tokens[:2] == [" ", "4"]

    options = {"model": "chat", "messages": user("How warm is Oslo?"), "max_tokens": 40}
    seeded = [
        client.chat.completions.create(
            **options | {"max_tokens": 4}, temperature=2, seed=3, n=2, logprobs=True, top_logprobs=3
        )
        for _ in "ab"
    ]
    first, second = ([choice.message.content for choice in done.choices] for done in seeded)
    assert first == second and first[0] != first[1] and len(seeded[0].choices[0].logprobs.content[0].top_logprobs) == 3

    schema = {
        "$defs": {"city": {"enum": ["Oslo", "Rome"]}},
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}},
    }
    schema |= {"required": ["city"], "additionalProperties": False}
    shaped = client.chat.completions.create(
        **options, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    )
    assert json.loads(shaped.choices[0].message.content) == {"city": "Oslo"}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    with client.chat.completions.stream(**options, tools=tools, tool_choice="required") as stream:
        (choice,) = stream.get_final_completion().choices
    called = choice.message.tool_calls[0].function
    assert (choice.finish_reason, called.name, json.loads(called.arguments)) == (
        "tool_calls",
        "weather",
        {"city": "Oslo"},
    )


@pytest.mark.parametrize("parameters", [{}, {"type": "object", "properties": {}}])
def test_a_forced_call_of_a_tool_without_arguments_has_none(client, parameters):
    tools = [{"type": "function", "function": {"name": "now", "parameters": parameters}}]
    options = {"model": "chat", "messages": user("The time?"), "temperature": 0, "max_tokens": 24}
    answer = client.chat.completions.create(**options, tools=tools, tool_choice="required")
    assert answer.choices[0].message.tool_calls[0].function.arguments == "{}"


def test_offsets_count_text_that_a_stop_holds_back(client):
    options = {"model": "chat", "prompt": "One, two,", "temperature": 0, "max_tokens": 4, "logprobs": 0}
    plain = client.completions.create(**options).choices[0].logprobs
    held = client.completions.create(**options, stop="".join(plain.tokens[:2]) + "\0").choices[0].logprobs
    assert held.text_offset == plain.text_offset == [len("".join(plain.tokens[:at])) for at in range(4)]


@pytest.mark.parametrize("is_binary", [True, False])
def test_tritons_client_runs_onnx_models(server, is_binary):
    import tritonclient.http as triton
    from tritonclient.utils import InferenceServerException, np_to_triton_dtype

    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=16)

    def start(name, **arrays):
        inputs = [
            triton.InferInput(key, list(array.shape), np_to_triton_dtype(array.dtype)) for key, array in arrays.items()
        ]
        filled = [one.set_data_from_numpy(array, is_binary) for one, array in zip(inputs, arrays.values(), strict=True)]
        return client.async_infer(name, filled, outputs=[triton.InferRequestedOutput("y", is_binary)])

    assert client.is_server_ready() and client.is_model_ready("layer") and not client.is_model_ready("other")
    assert client.get_model_metadata("layer")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 64]}]
    x, words = normal(3, 64), np.array(["é", ""], object)
    check_layer(start("layer", x=x).get_result().as_numpy("y"), x)
    joined = start("words", a=words, b=words[::-1]).get_result().as_numpy("y")
    assert [word.decode() if isinstance(word, bytes) else word for word in joined] == ["é", "é"]
    # Rows of different requests must not meet, and a bad index must fail only its own.
    centered = [start("centered", x=np.array([at, at + 2], np.float32)) for at in range(16)]
    assert all(one.get_result().as_numpy("y").tolist() == [-1, 1] for one in centered)
    for at, one in enumerate([start("lookup", x=np.array([at % 4])) for at in range(16)]):
        if at % 4 < 3:
            assert one.get_result().as_numpy("y").tolist() == [5 + at % 4]
        else:
            with pytest.raises(InferenceServerException, match="out of range"):
                one.get_result()


def tensor(**changes):
    return {"inputs": [{"name": "x", "shape": [1], "datatype": "INT64", "data": [1]} | changes]}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/embeddings", b'{"input": ', 400, "JSON"),
        ("/v1/embeddings", b"[" * 99, 400, "nested"),
        ("/v1/embeddings", b" " * (17 << 20), 413, "longer than"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "2048"),
        ("/v1/embeddings", {"input": ["a", "b " * 300]}, 400, "input[1]: it has 302 tokens, and the model takes 256"),
        ("/v1/embeddings", {"input": "b " * 300, "truncate": True}, 200, '"prompt_tokens":256'),
        ("/v1/embeddings", {"input": [101] + [2000] * 300 + [102], "truncate": True}, 200, '"prompt_tokens":256'),
        ("/v1/chat/completions", {"messages": None}, 400, "messages"),
        ("/v1/embeddings", {"input": [999999]}, 400, "token 999999"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, 400, "not for embeddings"),
        ("/v1/embeddings", {"model": "layer.onnx", "input": "a"}, 404, "model_not_found"),
        ("/v1/chat/completions", {"messages": user("a"), "temperature": "hot"}, 400, "temperature"),
        ("/v1/chat/completions", {"messages": user("a " * 9000)}, 400, "context_length_exceeded"),
        (
            "/v1/chat/completions",
            {"messages": user("a"), "tools": [{"function": {"name": "f"}}]},
            400,
            "no place for tools",
        ),
        ("/v1/completions", {"prompt": "a", "n": 10**9}, 400, "128"),
        ("/v2/models/lookup/infer", tensor(shape=[1 << 40]), 400, "do not fill"),
        ("/v2/models/lookup/infer", tensor(data=[1.5]), 400, "floating point"),
        ("/v2/repository/models/lookup/load", {}, 404, "no such route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_answered_with_its_cause(server, path, body, status, words):
    found, text = call(server, path, body)
    assert found == status and words in text, text[:500]


def test_a_client_that_leaves_or_stalls_frees_its_work(server):
    endless = request("/v1/chat/completions", {"messages": user("Go on."), "ignore_eos": True})
    with socket.create_connection(("127.0.0.1", server.port)) as leaving:
        leaving.sendall(endless)
        wait_until(lambda: server.metric("frit_queue_requests") == 1)
    wait_until(lambda: server.metric("frit_queue_requests") == 0)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as stalling:
        stalling.sendall(endless[:-5])
        assert stalling.recv(99).startswith(b"HTTP/1.1 408")
    made = server.metric("frit_tokens_total")
    time.sleep(0.5)
    assert server.metric("frit_tokens_total") == made


def test_only_this_machines_clients_and_those_with_the_key_are_served(server, graphs):
    assert call(server, "/v1/models", headers={"Host": "localhost.example:80"})[0] == 403
    assert call(server, "/v1/embeddings", {"input": "a"}, {"Origin": "https://other.example"})[0] == 403
    exposed = subprocess.run(
        [*FRIT, "serve", graphs[0], "--host", "0.0.0.0"], capture_output=True, text=True, timeout=60, check=False
    )
    assert exposed.returncode == 1 and "--api-key" in exposed.stderr
    with serving(FRIT, graphs[0], "--api-key", "secret") as guarded:
        keys = [{}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer secret"}]
        assert [call(guarded, "/v2", headers=headers)[0] for headers in keys] == [401, 401, 200]
        assert call(guarded, "/health")[0] == 200


def test_a_full_queue_turns_requests_away_and_sigterm_finishes_the_rest():
    body = {"messages": user("Count."), "max_tokens": 30, "ignore_eos": True}
    with serving(FRIT, f"hf:{SMOLLM}", "--max-queue", 1) as server, ThreadPoolExecutor() as pool:
        accepted = pool.submit(call, server, "/v1/chat/completions", body)
        wait_until(lambda: server.metric("frit_queue_requests") == 1)
        assert call(server, "/v1/chat/completions", body)[0] == 503
        server.process.send_signal(signal.SIGTERM)
        assert json.loads(accepted.result()[1])["usage"]["completion_tokens"] == 30
        assert server.process.wait(60) == 0
