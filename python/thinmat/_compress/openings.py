"""First words for a model to continue, or to read, in many kinds of text.

What a pruned model keeps depends on the text that it sees, so variety counts for more than polish. Each
template's slots are filled at random, names and words from the model's own vocabulary.
"""

import random
import re
from typing import Any

_SLOTS = {
    "nation": "English American French German Irish Scottish Japanese Chinese Indian Australian Canadian "
    "Russian Italian Spanish Polish Mexican Brazilian Egyptian Dutch Swedish Greek Turkish Nigerian Korean",
    "job": "actor poet politician general footballer composer painter bishop novelist physicist singer "
    "architect engineer explorer cricketer philosopher journalist admiral director king queen lawyer coach",
    "work": "film novel album song opera play poem painting sitcom documentary musical magazine game comic",
    "place": "town village river mountain island castle church bridge highway railway museum university "
    "province lake stadium harbour temple park district airport",
    "event": "battle siege treaty election revolt expedition earthquake storm strike trial festival war "
    "championship flood invasion",
    "being": "bird fish fungus beetle tree mammal snake orchid dinosaur bacterium moth shark",
    "group": "company band party club regiment dynasty newspaper orchestra fleet tribe council studio team",
    "thing": "ship aircraft locomotive engine telescope protein mineral star theorem disease language coin",
    "field": "physics chemistry biology economics law medicine music geology astronomy philosophy history "
    "linguistics mathematics religion agriculture computing psychology art sport",
    "month": "January February March April May June July August September October November December",
    "language": "Python JavaScript C Java Rust Go SQL Bash",
    "module": "os sys re json math time itertools collections functools logging pathlib typing io socket "
    "threading argparse subprocess struct datetime unittest numpy ast",
    "verb": "get set parse load find build check update read write format make is iter run",
}

_ENCYCLOPAEDIA = """\
{Name} {Name} ({day} {month} {year} - {day} {month} {year}) was a noted {nation} {job} who
{Name} {Name} (born {month} {day}, {recent}) is a well-known {nation} {job}.
{Name} {Name}\\n\\nEarly life and career\\n\\nBorn in {Name} in {year}, the future {job}
{Name} is a {recent} {nation} {work} by {Name} {Name}.
"The {Name} of {Name}" is a {work} that first appeared in {month} {recent}. It
Reception\\n\\nCritics were divided over the {work}. Writing in {recent}, {Name} {Name} called it "
Production\\n\\nWork on the {work} began in {month} {recent}, when {Name}
Plot\\n\\nThe {work} follows {Name}, a young {job} who
{Name} is a {place} in the {nation} region of {Name}, about {number} km
History\\n\\nThe {place} of {Name} is first recorded in {year}, when
The {event} of {Name} took place on {day} {month} {year}, between
Aftermath\\n\\nIn the weeks after the {event}, the {nation}
On the morning of {day} {month} {year}, the {nation} {group} under {Name}
{Name} {word} is a species of {being} found in
Taxonomy\\n\\nThe {being} was first described in {year} by {Name}
The {Name} {group} was founded in {year} by the {nation} {job} {Name}
In the {recent} season, the {Name} {group}
The {Name} was a {nation} {thing} of {year}. It
In {field}, the {word} {word} is
{Name}\\nFrom the free encyclopedia\\n\\n
By {year}, {Name} had
According to the historian {Name} {Name}, the {event} of {year}
After the death of {Name} in {year}, the {nation}
However, in {month} {recent} the {group}
The {nation} {word} of the {day}th century"""

_PROSE = """\
{Name}, {month} {day} - Officials said on Monday that the {word}
{Name} {Name}, the {nation} {job}, told reporters that
Shares of {Name} fell {day} percent after
"I never thought that the {word} would matter," said {Name}.
Chapter {day}\\n\\nIt was late in {month} when {Name} reached the {place}
Once there was a {job} named {Name}, who
Dear {Name},\\n\\nThank you for your letter about the {word}
Abstract\\n\\nWe study {word} {word} in {field}.
Last week I finally tried the {word}, and
Review: this {work} is
Section {day}. The {group} shall
Ingredients\\n\\n- {day}
Problem {day}. A {job} has {number}
Question: Why is {word} important in {field}?\\nAnswer:
Die {Name} ist
La ville de {Name} est
El {word} de {Name} es"""

_CODE = '''\
import {module}\\nimport {module}\\n\\n\\ndef {verb}_{word}(
"""Tools for {word} {word}.\\n\\nThis module
class {Name}{Name}:\\n    """
class {Name}Error(Exception):\\n    pass\\n\\n\\nclass {Name}
    def _{verb}_{word}(self, {word}, {word}=None):\\n
def {verb}_{word}({word}, *args, **kwargs):\\n    """Return
        if not isinstance({word}, {Name}):\\n            raise
    for {word} in self._{word}:\\n        try:\\n
# {Name} the {word} before the {word} is used.\\n_{word} =
from {module} import {word}\\n\\n__all__ = ["
#include <stdio.h>\\n\\nstatic int {verb}_{word}(
export function {verb}{Name}({word}) {{\\n
public class {Name}{Name} {{\\n    private
#!/bin/sh\\n# {verb} the {word}\\n
# {Name}\\n\\n## Usage\\n\\n```'''

_QUESTIONS = """\
What does "{word}" mean?
Who was {Name}?
Tell me about a famous {nation} {job}.
Explain one idea of {field} in simple words.
What happened in {year}?
Write an encyclopedia article about the {event} of {Name}.
Write a short story about a {job} and a {being}.
Write a {language} function to {verb} a {word}.
What is {number} plus {day}?
Give me three tips about {word}.
What is the largest {nation} {place}, and where is it?
How does a {thing} work?
What is the difference between {word} and {word}?
Write a polite email to {Name} about the {word}.
Hello! Can you help me with {field}?"""

# Each kind of text, with its share. The rest, None, starts anywhere in the vocabulary, and so reaches the
# languages and subjects that no template names.
_KINDS = {_ENCYCLOPAEDIA: 50, _PROSE: 12, _CODE: 18, _QUESTIONS: 10, None: 10}


class Openings:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        pieces = sorted({each.lstrip("Ġ▁") for each in tokenizer.get_vocab()})
        self.slots: dict[str, Any] = {name: words.split() for name, words in _SLOTS.items()}
        words = [each for each in pieces if re.fullmatch("[a-z]{4,}", each)] or self.slots["thing"]
        common = set(pieces)  # a word that has no small-letter form is most likely a name
        names = [
            each for each in pieces if re.fullmatch("[A-Z][a-z]{2,}", each) and each.lower() not in common
        ]
        self.slots |= {"word": words, "Name": names or [each.title() for each in words]}
        self.slots |= {"day": range(2, 29), "number": range(2, 900)}
        self.slots |= {"year": range(1500, 2015), "recent": range(1935, 2021)}

    def draw(self, chance: random.Random) -> tuple[str | None, bool]:
        """Some words or None, and whether they are a question."""
        kind = chance.choices(list(_KINDS), list(_KINDS.values()))[0]
        if kind is None:
            return None, False
        template = chance.choice(kind.splitlines()).replace("\\n", "\n").replace("{{", "{")
        text = re.sub(r"\{(\w+)\}", lambda slot: str(chance.choice(self.slots[slot[1]])), template)
        return text, kind is _QUESTIONS

    def tokens(self, chance: random.Random) -> tuple[list[int], bool]:
        """Ids, perhaps none, and whether they open a conversation."""
        text, is_question = self.draw(chance)
        if text is None:
            return [], False
        is_chat = is_question and bool(getattr(self.tokenizer, "chat_template", None))
        if is_chat:
            turn = [{"role": "user", "content": text}]
            text = self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        ids: list[int] = self.tokenizer(text, add_special_tokens=not is_chat).input_ids
        return (ids[:-1] if not is_chat and ids[-1:] == [self.tokenizer.eos_token_id] else ids), is_chat
