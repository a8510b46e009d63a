"""OpenAI's embeddings, and the reranking of Cohere and Jina."""

import base64
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from ..llm import AsyncLLM
from ..service.embedding import (
    EmbedOptions,
    Ranked,
    RerankOptions,
    TextVectors,
    ranking,
)
from ..settings import MOST_TEXTS
from ..validation import Items, at_most, if_given, option
from .base import Caller, Operation
from .openai import OpenAIOperation, require_name


class _Body(BaseModel):
    """What both bodies have."""

    model: str | None = option("The model's name, as in `/v1/models`, or absent.")
    user: str | None = option("Ignored.")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send other servers' fields as null, which asks for nothing."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


def _no_token_ids(given: Any) -> Any:
    """Nothing says whose ids they are, and those of another tokenizer would give a wrong vector."""
    first = given[0] if isinstance(given, list) and given else None
    if type(first) is int or isinstance(first, list):
        raise ValueError(
            "should be text, not token ids, which are most often OpenAI's and mean other words to "
            "this model; in LangChain, give OpenAIEmbeddings `check_embedding_ctx_length=False`"
        )
    return given


class EmbeddingBody(_Body, EmbedOptions):
    """The texts to embed."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": ["The cat sleeps.", "A kitten takes a nap."]}]}
    )

    input: Annotated[
        str | Annotated[Items[str], Field(min_length=1, max_length=MOST_TEXTS)],
        BeforeValidator(_no_token_ids),
    ] = Field(description="A text or a list of texts. Token ids are refused.")
    encoding_format: Literal["float", "base64"] | None = option(
        "base64 gives each vector's little-endian float32 bytes."
    )


class Vector(BaseModel):
    """One text's embedding."""

    object: Literal["embedding"] = Field(description="What this is.")
    index: int = Field(description="Of the text in `input`.")
    embedding: list[float] | str = Field(description="Numbers, or base64.")


class TextUsage(BaseModel):
    """A count of tokens."""

    prompt_tokens: int = Field(description="With prompts and special tokens, and after any cut.")
    total_tokens: int = Field(description="The same.")


class VectorList(BaseModel):
    """The embeddings, in the order of their texts."""

    object: Literal["list"] = Field(description="What this is.")
    data: list[Vector] = Field(description="One for each text.")
    model: str = Field(description="The served model.")
    usage: TextUsage = Field(description="The tokens that the model read.")


class RerankDocument(BaseModel):
    """A text to rank. Its other keys are not read."""

    text: str = Field(description="The text.")


_TextOrDocument = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[RerankDocument, Tag("<object>")],
    Discriminator(
        lambda given: "<object>" if isinstance(given, dict | RerankDocument) else "<text>"
    ),
]


class RerankBody(_Body, RerankOptions):
    """A query, and the texts to rank for it."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "query": "What do pandas eat?",
                    "documents": ["Paris lies on the Seine.", "The giant panda lives on bamboo."],
                }
            ]
        }
    )

    query: str = Field(description="What is looked for.")
    documents: Items[_TextOrDocument] = Field(
        description="Texts, or objects with a `text`.", max_length=MOST_TEXTS
    )
    return_documents: bool | None = option("Repeat each text in its result.")


class RankedDocument(Ranked):
    """One document's place in the ranking."""

    document: RerankDocument | None = if_given("With `return_documents`.")


class RerankReply(BaseModel):
    """The documents, the most relevant first."""

    id: str = Field(description="Of this reply.")
    results: list[RankedDocument] = Field(description="The most relevant first.")
    model: str = Field(description="The served model.")
    usage: TextUsage = Field(description="The tokens that the model read.")


class _Encoding(OpenAIOperation, Operation):
    """What embedding and reranking have in common."""

    def _begin(
        self, body: EmbeddingBody | RerankBody, texts: Sequence[str], llm: AsyncLLM, query: str = ""
    ) -> None:
        self._texts, self._encoder = texts, llm.encoder(self.task)
        require_name(body.model, self._encoder.served_names, self._encoder.name)
        field, settings = self.field_names["texts"], llm.settings
        at_most(field, len(texts), settings.max_texts, "MAX_TEXTS", "the texts in {field}")
        size = sum(map(len, texts)) + len(texts) * (len(query) + len(body.prompt or ""))
        what = "the characters in {field}" + ", with {query} for each," * bool(query)
        at_most(field, size, settings.max_text_characters, "MAX_TEXT_CHARACTERS", what)

    def _shared(self, encoded: TextVectors) -> dict[str, Any]:
        usage = TextUsage(prompt_tokens=encoded.tokens, total_tokens=encoded.tokens)
        return {"model": self._encoder.served_names[0], "usage": usage}


class Embeddings(_Encoding):
    """Turn each text into a vector. One that is too long is refused, unless `truncate` is set."""

    name, task, body_type, reply_type = "embeddings", "embed", EmbeddingBody, VectorList
    field_names = {"texts": "input"}  # noqa: RUF012

    def __init__(self, body: EmbeddingBody, llm: AsyncLLM, caller: Caller) -> None:
        self._body = body
        self._begin(body, [body.input] if isinstance(body.input, str) else body.input, llm)

    async def answer(self, llm: AsyncLLM, caller: Caller) -> VectorList:
        work = partial(self._encoder.embed, self._texts, self._body, caller.owner, caller.record)
        encoded = await llm.lifecycle.run(caller.owner, caller.record.arrived, work)
        return await llm.workers.run(
            caller.owner, partial(self._reply, encoded), len(self._texts) > 8
        )

    def _reply(self, encoded: TextVectors) -> VectorList:
        packed = self._body.encoding_format == "base64"
        data = [
            Vector.model_construct(
                object="embedding",
                index=place,
                embedding=base64.b64encode(each.astype("<f4")).decode()
                if packed
                else each.tolist(),
            )
            for place, each in enumerate(encoded.vectors)
        ]
        return VectorList(object="list", data=data, **self._shared(encoded))


class Rerank(_Encoding):
    """Order documents by how well each answers a query, as on Cohere's and Jina's routes."""

    name, task, body_type, reply_type = "rerank", "rerank", RerankBody, RerankReply
    field_names = {"texts": "documents"}  # noqa: RUF012

    def __init__(self, body: RerankBody, llm: AsyncLLM, caller: Caller) -> None:
        self._body = body
        self._begin(
            body, [x if isinstance(x, str) else x.text for x in body.documents], llm, body.query
        )

    async def answer(self, llm: AsyncLLM, caller: Caller) -> RerankReply:
        body, texts = self._body, self._texts
        work = partial(self._encoder.score, body.query, texts, body, caller.owner, caller.record)
        encoded = await llm.lifecycle.run(caller.owner, caller.record.arrived, work)
        results = [
            RankedDocument(
                **dict(each),
                document=RerankDocument(text=texts[each.index]) if body.return_documents else None,
            )
            for each in ranking(encoded.vectors, body.top_n)
        ]
        return RerankReply(
            id=f"rerank-{uuid.uuid4().hex}", results=results, **self._shared(encoded)
        )
