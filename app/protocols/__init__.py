"""The protocols that clients speak. The routes and `batch` share them, and they know no HTTP."""

from .anthropic import CountTokens, Messages
from .base import Operation
from .embeddings import Embeddings, Rerank
from .libretranslate import Detect, Translate
from .openai import Chat, Completions
from .responses import Responses
from .tgi import Generate, GenerateStream, Predict

# Each gets a route. `/docs` lists them in this order.
PROTOCOLS: dict[str, type[Operation]] = {
    "/generate": Generate,
    "/generate_stream": GenerateStream,
    "/predict": Predict,
    "/": Predict,
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,  # where Cohere's present client calls
    "/translate": Translate,
    "/detect": Detect,
}
