#!/usr/bin/env python3
"""Write what transformers makes of small templates to models/src/text/tests/idioms.json.

pip install transformers jinja2
tests/oracles/template_idioms.py
"""

import json
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

OUT = Path(__file__).parents[2] / "models/src/text/tests/idioms.json"
MESSAGES = [{"role": "system", "content": "0"}, {"role": "user", "content": "1"}]
VALUE = "{'z': [1, 2.0, none, true, [], {}], 'a': {'<é>': '🦙\\n\"\\'&\x7f\x01'}}"
TEMPLATES = [
    "{{ messages | tojson }} {{ messages }}",
    *(
        "{{ " + VALUE + " | tojson" + options + " }}"
        for options in [
            "",
            "(indent=2)",
            "(indent=0)",
            "(indent='\\t')",
            "(indent=none)",
            "(ensure_ascii=true)",
            "(sort_keys=true, separators=(',', ':'))",
        ]
    ),
    "{{ [0.1, 1e16, 1e15, 0.0001, 0.00001, -1.5e-300, 12345678901234567890] | tojson }} {{ {1: 2, none: 3} | tojson }}",
    "{{ '<' + ('>' | tojson) + '&' + '\"' }}",
    "{{ none }} {{ true }} {{ 1.0 }} {{ 7 / 2 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ ['a', none, (1, 2)] }} {{ {'a': 'b'} }}",
    "{{ tools is none }} {{ tools is defined }} {{ tools is iterable }} {{ missing is iterable }} [{{ missing }}]",
    "{{ 'a' is sequence }} {{ {} is sequence }} {{ 1 is sequence }} {{ 'a' is iterable }} {{ messages[0] is mapping }}",
    "{{ messages[0].tool_calls is defined }} {{ 'name' in messages[0] }} {{ messages[0].get('name') }}",
    "[{{ ' \x1c\u00a0a \\n' | trim }}] [{{ 'xax' | trim('x') }}] [{{ missing | trim }}] [{{ none | trim }}] {{ 1 | trim }}",
    "{{ ' a b '.strip().split(' ')[-1] }} {{ 'a,b,c'.split(',', 1) }} {{ 'ab'.startswith(('x', 'a')) }}",
    "{{ 'a,b,c'.rsplit(',', 1) }} {{ 'a,b'.partition(',') }} {{ 'ab'.removeprefix('a') }} {{ 'ab'.removesuffix('b') }}",
    "{{ 'a,b,c'.rpartition(',') }} {{ 'a'.partition(',') }} {{ 'a'.rpartition(',') }} {{ 'a,b,c'.rsplit(',') }}",
    "{{ 'éab'[1:] }} {{ 'é' | length }} {{ messages[::-1][0].role.title() }} {{ '%s!' | format('a') }} {{ '{}!'.format(1) }}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') }}",
    "{% for m in messages %}{{ loop.previtem.role if loop.previtem }}{% if loop.last %}{% break %}{% endif %}-{% endfor %}",
    "{% set x = 1 %}{% for m in messages %}{% set x = 2 %}{% endfor %}{{ x }}",
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {# note #}\n  {%+ if true +%}\nc{% endif %}\n\n",
    "a\r\n{{ 'b\r\nc' }}\rd",
    "a\n  {% generation %}\n  b{% set x = 1 %}\n  {%- endgeneration -%}\n  c{{ x }} generation",
]


def main() -> None:
    cases = [(text, render_jinja_template([MESSAGES], chat_template=text)[0][0]) for text in TEMPLATES]
    OUT.write_text("[\n" + ",\n".join(json.dumps(case) for case in cases) + "\n]\n")


if __name__ == "__main__":
    main()
