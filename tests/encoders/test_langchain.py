"""The manual's RAG program, on LangChain's own clients and one server."""

import re

import pytest

from tests.docs.generated import ROOT
from tests.docs.test_pages import run_commands
from tests.encoders.models import EMBEDDER, RERANKER
from tests.serving import CHAT_MODEL, serve

pytestmark = pytest.mark.slow


def test_the_rag_program_and_langchains_token_ids(monkeypatch, capsys, tmp_path):
    import openai
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    options = {"embedding_model_id": EMBEDDER, "rerank_model_id": RERANKER}
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.S)
    (program,) = (each for each in programs if "langchain" in each)
    with serve(CHAT_MODEL, **options) as client:
        exec(program.replace("http://127.0.0.1:8080", client.url), names := {})
        assert "Tuesday" in names["best"]
        assert "Tuesday" in capsys.readouterr().out
        assert '"results":[{"index":1,' in run_commands("README.md#RAG", tmp_path, client.url)
        # In place of OpenAI's vocabulary, which it would download.
        ranks = {bytes([byte]): byte for byte in range(256)}
        bytewise = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
        monkeypatch.setattr(tiktoken, "get_encoding", lambda _: bytewise)
        by_default = OpenAIEmbeddings(model=EMBEDDER, base_url=f"{client.url}/v1", api_key="-")
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            by_default.embed_query("tea")
