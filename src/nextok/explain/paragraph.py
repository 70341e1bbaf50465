"""The explanation of a source that is answered sentence by sentence."""

from collections.abc import Callable
from dataclasses import replace

from nextok.decoding.request import Generation, Request
from nextok.decoding.search import Observer
from nextok.decoding.task import JoinedHypothesis
from nextok.errors import notices
from nextok.explain.explanation import Explanation
from nextok.explain.focus import LISTED_STEPS, Omissions
from nextok.explain.inquiry import MOST_INPUT, Inquiry
from nextok.explain.replay import labelled
from nextok.explain.steps import Step


def explain_paragraph(
    whole: Inquiry, run: Callable[[Request, Observer], Generation]
) -> Explanation:
    """Every sentence's steps, as one sequence. Attention and beams are the first sentence's."""
    request, subject, focus = whole.request, whole._subject, whole._focus
    for notice in (*request.notices, "The attention and beams shown are the first sentence's."):
        notices.warning(notice)
    joined = [
        JoinedHypothesis(request, rank) for rank in range(request.options.num_return_sequences)
    ]
    explained: list[Explanation] = []
    source: list[int] = []
    steps: list[Step] = []
    for sentence in request.sentences():
        inquiry = Inquiry(subject, focus, replace(sentence, notices=()), whole._origins)
        result = run(inquiry.request, inquiry.recorder)
        if not joined[0].finish_reason:
            explained[1:] = [own := inquiry.explanation(result)]
            steps += _following(steps, own.steps)
            source += sentence.source
        for each in joined:
            each.add(result)
        if all(each.finish_reason for each in joined):
            break
        focus = replace(focus, layers=[], steps=None)
    facts, omissions = explained[0]._facts, Omissions()
    omissions.note("source", MOST_INPUT, len(source))
    omissions.note("candidates", sum(bool(step.candidates) for step in steps), len(steps))
    facts |= {
        "source": labelled(subject.tokenizer, source, range(len(source))[:MOST_INPUT]),
        "ending": explained[-1]._facts["ending"],
        "omitted": facts["omitted"] | omissions.counts,
    }
    return Explanation(request.output([each.hypothesis() for each in joined]), steps, facts)


def _following(before: list[Step], steps: list[Step]) -> list[Step]:
    count, total = len(before), before[-1].total if before else 0.0
    moved = [
        replace(step, index=index, position=count + step.position, total=total + step.total)
        for index, step in enumerate(steps, count)
    ]
    return [
        replace(step, stages=[], candidates=[]) if count and step.index >= LISTED_STEPS else step
        for step in moved
    ]
