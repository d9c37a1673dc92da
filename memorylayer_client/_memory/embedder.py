"""Finding out whether the server searches by meaning or only by words.

The server's default embedder is no model: its vector of a text counts the text's ASCII words, with
several words in each slot. It ranks "the" as high as any other word, matches some unrelated words,
and cannot read other scripts, so a search has to make up for each of those. No route names the
embedder, but its vectors give it away, because a model's vectors also have negative numbers.
"""

import attrs

from .._core.api import Api
from .._core.retry import logger
from .._errors import NotFoundError, UnknownRouteError
from .requests import list_active, memories


@attrs.define
class Embedder:
    """What a Recaller and its `using` copies have learnt about their server's embedder."""

    _counts_words: bool | None = None
    _has_warned: bool = False

    async def counts_words(self, api: Api) -> bool:
        """Whether the server has its default embedder, which is assumed until a vector is seen."""
        if self._counts_words is None and (vector := await _newest_vector(api)):
            self._counts_words = all(number >= 0 for number in vector)
        return self._counts_words is not False

    def explain_no_hits(self) -> None:
        """Log one warning if a search may have found nothing only because it went by words."""
        if self._counts_words and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "no memory shares a word with the query, and this server's embedder matches only "
                "words. To search by meaning, set MEMORYLAYER_EMBEDDING_PROVIDER on the server"
            )


async def _newest_vector(api: Api) -> list[float]:
    # The list leaves vectors out, even when it is asked for them.
    try:
        listed = (await list_active(api, page_size=1).page()).items
    except (NotFoundError, UnknownRouteError):
        return []
    head = await memories(api).find(listed[0]["id"]) if listed else None
    return (head or {}).get("embedding") or []
