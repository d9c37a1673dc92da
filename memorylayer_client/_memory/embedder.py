"""Finding out whether the server searches by meaning or only by words.

The server's default embedder is no model: its vector of a text counts the text's ASCII words, with
several words in each slot. It ranks "the" as high as any other word, matches some unrelated words,
and cannot read other scripts, so a search has to make up for each of those. No route names the
embedder, but its vectors give it away, because a model's vectors also have negative numbers.
"""

from collections.abc import Sequence

import attrs

from .._core.api import Api
from .._core.retry import logger
from .._core.revisions import Json
from .._errors import NotFoundError, UnknownRouteError
from .requests import list_active, memories


@attrs.define
class Embedder:
    """What a Recaller and its `using` copies have learnt about their server's embedder."""

    _counts_words: bool | None = None
    _has_warned: bool = False

    async def counts_words(self, api: Api, hits: Sequence[Json] = ()) -> bool:
        """Whether the server has its default embedder, which is assumed until a vector is seen.

        The vector is that of one of `hits`, or else of the workspace's newest memory.
        """
        if self._counts_words is None and (samples := hits or await _newest(api)):
            # The list leaves vectors out, even when it is asked for them.
            head = await memories(api).find(samples[0]["id"])
            if head and (vector := head.get("embedding")):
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


async def _newest(api: Api) -> Sequence[Json]:
    try:
        return (await list_active(api, page_size=1).page()).items
    except (NotFoundError, UnknownRouteError):
        return ()
