import asyncio
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
from structlog.testing import capture_logs

from loopstop.config import EmbedderSettings
from loopstop.embeddings import embedder as embedder_module
from loopstop.embeddings.embedder import Embedder
from loopstop.embeddings.encoders import REVISIONS, model_folder

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def loaded(settings):
    embedder = Embedder(settings)
    if not embedder.load():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(embedder.problem)
    return embedder


@pytest.fixture(scope="module")
def embedder():
    embedder = loaded(EmbedderSettings())
    yield embedder
    embedder.close()


@pytest.fixture
async def started(embedder, monkeypatch):
    monkeypatch.setattr(embedder_module, "FIRST_RETRY", 0.02)
    started = Embedder(EmbedderSettings())
    started.start()
    await reaches(started, "ready")
    yield started
    started.close()


def children():
    return set(psutil.Process().children())


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def reaches(embedder, status):
    await until(lambda: embedder.status == status)


async def test_a_paraphrase_is_near_and_another_subject_is_far(embedder):
    vectors = await embedder.embed(["cheap flights to Paris", "low-cost plane tickets to Paris", "fix the unit test"])
    assert (vectors.dtype, vectors.shape) == (np.float32, (3, 384))
    same, near, far = vectors @ vectors[0]
    assert same == pytest.approx(1, abs=1e-5)
    assert near > 0.75
    assert far < 0.2


async def test_any_text_has_a_vector_that_does_not_depend_on_its_company(embedder):
    vectors = await embedder.embed(["plan", "", "\0", "half \ud83d pair", "word " * 1_000_000])
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.array_equal(vectors[0], embedder.embed_now(["plan"])[0])


def test_a_fetched_model_loads_without_any_connection_and_with_telemetry_off(embedder):
    script = """
import os, sys
from loopstop.config import EmbedderSettings
from loopstop.embeddings.encoders import encoder_in, model_folder
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
encoder_in(model_folder(EmbedderSettings().model, "onnx", download=False), "onnx")
from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY
assert HF_HUB_DISABLE_TELEMETRY and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.run([sys.executable, "-c", script], env=environment, check=False).returncode == 0


async def test_a_missing_model_is_reported_once_and_taken_up_when_it_appears(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr(embedder_module, "FIRST_RETRY", 0.02)
    late = Embedder(EmbedderSettings(str(tmp_path / "model")))
    with capture_logs() as logs:
        late.start()
        await reaches(late, "missing")
        assert await late.embed(["plan"]) is None
        await asyncio.sleep(0.1)
        (tmp_path / "model").symlink_to(model_folder(EmbedderSettings().model, "onnx", download=False))
        await reaches(late, "ready")
    assert (await late.embed(["plan"])).shape == (1, 384)
    late.close()
    assert sum("missing" in entry["event"] for entry in logs) == 1


async def test_a_model_that_fails_gives_no_vectors_and_is_loaded_again(started, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(embedder_module, "encodable", len)
        assert await started.embed(["marker"]) is None
    assert (started.status, started.problem) == ("failing", "embedding raised TypeError")
    await reaches(started, "ready")
    assert (await started.embed(["plan"])).shape == (1, 384)


async def test_work_past_the_queues_limit_is_turned_away(embedder, monkeypatch):
    monkeypatch.setattr(embedder_module, "MAX_WAITING", 4)
    queued = asyncio.create_task(embedder.embed(["plan"] * 4))
    await asyncio.sleep(0)
    assert await embedder.embed(["one more"]) is None
    assert len(await queued) == 4
    assert embedder.status == "ready"


async def test_the_model_runs_only_while_there_are_requests(embedder, monkeypatch):
    monkeypatch.setattr(embedder_module, "FIRST_RETRY", 0.02)
    others, idle = children(), Embedder(EmbedderSettings())
    idle.start()
    await until(lambda: idle.status == "ready" and children() == others)
    idle.expect_requests()
    await until(lambda: children() != others)
    with monkeypatch.context() as patch:
        patch.setattr(embedder_module, "MAX_IDLE", 0)
        await until(lambda: children() == others)
    assert np.array_equal(await idle.embed(["plan"]), embedder.embed_now(["plan"]))
    idle.close()
    assert children() == others


async def test_a_model_whose_process_was_killed_is_started_again(embedder):
    others, killed = children(), loaded(EmbedderSettings())
    (process,) = children() - others
    process.kill()
    await until(lambda: process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)
    assert (await killed.embed(["plan"])).shape == (1, 384)
    killed.close()


def test_a_module_in_the_current_folder_is_not_run(embedder, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    elsewhere = Embedder(EmbedderSettings())
    assert elsewhere.load(download=False)
    elsewhere.close()


async def test_a_request_that_comes_while_a_cached_model_loads_gets_its_vectors(embedder):
    starting = Embedder(EmbedderSettings())
    starting.start()
    assert (await starting.embed(["plan"])).shape == (1, 384)
    starting.close()


async def test_it_can_be_turned_off(configure):
    embedder = Embedder(configure('embedder.backend = "off"').embedder)
    embedder.start()
    assert (embedder.status, await embedder.embed(["plan"])) == ("off", None)


def test_another_model_asks_for_the_extra(configure, monkeypatch):
    monkeypatch.setattr("loopstop.embeddings.encoders.find_spec", lambda _: None)
    embedder = Embedder(configure(f'embedder.model = "{MULTILINGUAL}"').embedder)
    assert not embedder.load()
    assert '"sentence-transformers" extra' in embedder.problem


@pytest.mark.skipif(not find_spec("sentence_transformers"), reason="needs the sentence-transformers extra")
def test_a_multilingual_model_tells_korean_paraphrases_from_other_plans(configure):
    pairs = [
        ("내일 서울 날씨 검색", "서울의 내일 일기 예보 찾기"),
        ("주문 취소와 환불 방법", "구매를 취소하고 돈을 돌려받는 법"),
        ("파이썬 테스트 오류 원인", "파이썬 테스트가 실패하는 이유"),
        ("파리행 저렴한 항공권", "파리로 가는 싼 비행기 표"),
    ]
    embedder = loaded(configure(f'embedder.model = "{MULTILINGUAL}"').embedder)
    plans, paraphrases = (embedder.embed_now(texts) for texts in zip(*pairs, strict=True))
    embedder.close()
    similarity = plans @ paraphrases.T
    assert similarity.diagonal().min() > 0.75
    assert similarity[~np.eye(len(pairs), dtype=bool)].max() < 0.7


def test_the_default_model_is_taken_at_its_pinned_revision(embedder):
    settings = EmbedderSettings()
    assert model_folder(settings.model, "onnx", download=False).name == REVISIONS[settings.model]
