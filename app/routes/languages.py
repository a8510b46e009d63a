"""LibreTranslate's list of languages. Its clients ask for that with no key."""

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json

from ..protocols.libretranslate import OfferedLanguage, Translate, offered_languages
from .bodies import LlmDependency
from .errors import documented

router = APIRouter(tags=[Translate.tag])


@router.get(
    "/languages",
    response_model=list[OfferedLanguage],
    responses=documented(403, 404, 503, protocol=Translate),
)
async def languages(request: Request, llm: LlmDependency) -> Response:
    """Each language with those that it can be translated into. Some models take others too."""
    state = request.app.state
    if not hasattr(state, "languages"):  # a large model has a quarter of a million pairs
        state.languages = to_json(offered_languages(llm))
    return Response(state.languages, media_type="application/json")
