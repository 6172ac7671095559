"""Whether a run of 0.1.0, which kept no hash of its examples, was trained on the examples that a source gives now."""

from collections import Counter

from jinja2 import TemplateError

from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.conversations.layouts import Conversation, read_conversations
from lightning_lm.data.conversations.left_out import Tally, UnfitRowError
from lightning_lm.data.conversations.messages import is_learned, reasoning_of
from lightning_lm.data.conversations.template import ANSWER, ANSWERED, ASKED
from lightning_lm.data.sources import Source


def other_rows_since_first_release(source: Source, chat: ChatFormat, encoder_decoder: bool) -> str | None:
    """Return why the conversations, and so their division into train and val, differ from 0.1.0's, if they do."""
    tally, kept = Tally(), 0
    for conversation in read_conversations(source, Counter(), tally=tally):
        if not conversation.is_as_written:
            return f"{conversation.place} is now read otherwise"
        if encoder_decoder and any(map(reasoning_of, filter(is_learned, conversation.messages))):
            return f"{conversation.place} is now left out"
        try:
            chat.write(conversation.messages, conversation.tools)
        except UnfitRowError:
            return f"{conversation.place} is now left out"
        kept += 1
    if left_out := tally.rows.total() - kept:
        return f"{left_out:,} rows of {source} are now left out"
    return None


def other_tokens_since_first_release(source: Source, chat: ChatFormat) -> str | None:
    """Return why the same conversations have other tokens, or learn other ones, than in 0.1.0, if they do."""
    if chat.written_date:
        return "the chat template writes the date, which the run did not keep"
    if chat.writer.template.missing_header:
        return "the header of each answer is no longer learned"
    for conversation in read_conversations(source, Counter(), tally=Tally()):
        if not _is_written_alike(conversation, chat):
            return f"{conversation.place} now gives another example"
    return None


def _is_written_alike(conversation: Conversation, chat: ChatFormat) -> bool:
    """0.1.0 gave the template each row as it was, and ended every answer at the token that follows the last."""
    template = chat.writer.template
    written, escape = chat.write(conversation.messages, conversation.tools)
    if written.is_respelled or any(map(reasoning_of, conversation.messages)):
        options = {"chat_template": chat.template, "tools": escape(conversation.tools), "tokenize": False}
        try:
            if written.text != chat.tokenizer.apply_chat_template(escape(conversation.messages), **options):
                return False
        except (TemplateError, TypeError, ValueError):
            return False
    only_end = template.special.findall(template.trial([ASKED, ANSWERED]).partition(ANSWER)[2])[0]
    answers = zip(filter(is_learned, conversation.messages), written.answers, strict=True)
    return all(message.get("tool_calls") or written.text.endswith(only_end, *span) for message, span in answers)
