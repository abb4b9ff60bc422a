"""Random shell scripts that start vLLM, with constructs that the reader follows and others that it does not.

`probe` and `figure` stand for commands whose status and output depend on the machine.
"""

# ruff: noqa: E501  (several short forms share a line)

import random

START = "A=1; B=2; C=; F='--seed 3'; L=(--block-size 16); unset U\n"


def script_of(seed):
    chance = random.Random(seed)
    maker = _Maker(chance, is_wild=chance.random() < 0.5)
    functions = [
        f"{name}() {{ {maker.block(1, 'function')}; }}" for name in ("f", "g")[: chance.randint(0, 2)]
    ]
    maker.functions = ["f", "g"][: len(functions)]
    body = [maker.statement(2, "") for _ in range(chance.randint(1, 5))]
    return START + "\n".join([*functions, *body, maker.start()]) + "\nwait\n"


class _Maker:
    def __init__(self, chance, is_wild):
        self.chance, self.is_wild, self.functions = chance, is_wild, []

    def one_of(self, plain, wild=()):
        return self.chance.choice([*plain, *plain, *(wild if self.is_wild else ())])

    def name(self):
        return self.chance.choice("AB")

    def number(self):
        name, digit = self.name(), self.chance.randint(1, 9)
        return self.one_of(
            [
                f"{digit}", f"${name}", f'"${name}"', f"${{{name}}}", f"${{U:-{digit}}}", f"${{C:-${name}}}",
                f"${{1:-{digit}}}", f"$(({name} + {digit}))", f"$((${name} * 2 % 7 + 1))", f"'{digit}'",
                f'"${{{name}:+{digit}}}"', f"${{U:={digit}}}", f"1${name}", f"$(($# + {digit}))",
            ],
            [
                "$(figure)", "`figure`", f"$(echo {digit})", f"${{#{name}}}", f"${{{name}/1/5}}", "${#L[@]}",
                f"$(({name}++ + 1))", f"${{{name}:0:1}}", f"$[{name}+1]", f"$(({name} > 1 ? 4 : 5))",
                f"$((0{digit % 8}0 + 1))", "$(($? + 1))", f"${{{name}%%9}}", f"$(({name} += 2))",
            ],
        )  # fmt: skip

    def condition(self):
        name, digit = self.name(), self.chance.randint(1, 3)
        return self.one_of(
            [
                "true", "false", f'[ "${name}" = {digit} ]', f"[[ ${name} -gt {digit} ]]", '[ -z "$C" ]',
                '[ -n "${U:-}" ]', f"! [ ${name} -eq {digit} ]", f"[[ ${name} == {digit}* || -n $C ]]",
                f"test ${name} != {digit}", "[ $# -gt 0 ]", "[ -n $C ]", *self.functions,
            ],
            [
                "probe", "! probe", f"(({name} > {digit}))", "[ -f marker ]", f"[[ ${name} =~ ^[12]$ ]]",
                "probe | cat", "[[ -v U ]]", f"[ ${name} = {digit} -o -n \"$C\" ]", f"[[ ${name} < {digit} ]]",
                "command -v probe >/dev/null", "probe >/dev/null 2>&1", f"{name}=$(probe)",
            ],
        )  # fmt: skip

    def block(self, depth, inside):
        return "; ".join(self.statement(depth - 1, inside) for _ in range(self.chance.randint(1, 3)))

    def statement(self, depth, inside):
        if depth and self.chance.random() < 0.45:
            return self.compound(depth, inside)
        name, number = self.name(), self.number()
        scoped = {
            "function": [f"local {name}={number}", "return", "return 1", f"declare {name}={number}", "shift"],
            "loop": ["break", "continue"],
        }.get(inside, [])
        return self.one_of(
            [
                f"{name}={number}", f"{name}={number}", f"C={number}", f"export VLLM_A={number}", "unset VLLM_A",
                f"VLLM_B={number}", "export VLLM_B", f'F="$F --max-loras "{number}', "F+=' --seed 5'",
                f"L+=(--max-logprobs {number})", f"L=(--block-size {number})", f"set -- {number} 4", "shift",
                f"echo {number} >/dev/null", ': "${C:=7}"', "set -a", "set +a", "L=()", "set -e", "source more.sh",
                f"eval '{name}=8'", *scoped, *scoped, *(f"{call} {number}" for call in self.functions),
            ],
            [
                f"(({name}++))", f"let {name}+=1", f"read {name} <<< 6", f"printf -v {name} %s 5", f"declare -i {name}",
                f"readonly {name}", "IFS=-", f"L[1]={number}", "unset 'L[1]'", "export $(cat more.env)",
                f"declare -n R={name}; R=9", "export -n VLLM_A", "exit", "probe || exit 1", "break 2", "set -u",
                f"echo | {name}=7", f"{name}=4 true", f"{name}=4 :", f"eval \"$(echo {name}=3)\"", "cd /", "set -f",
                f"trap '{name}=9' DEBUG", f"declare -x VLLM_A={number}", f"typeset {name}=3", "mapfile -t L </dev/null",
                f"echo {name}=7 > more.sh", "set -o pipefail", "shift 2", f"unset {name}", "alias vllm=true",
                f"{name}=3 VLLM_B=4", f"export {name}=6 VLLM_A=${name}", f"for {name} in; do :; done",
                f"{{ {name}=5; }} >/dev/null", f"time {name}=5", "unset -f f", f"declare -g {name}=4",
            ],
        )  # fmt: skip

    def compound(self, depth, inside):
        test, block, other = self.condition(), self.block(depth, inside), self.block(depth, inside)
        body, name, simple = self.block(depth, "loop"), self.name(), self.statement(0, inside)
        return self.one_of(
            [
                f"if {test}; then {block}; fi", f"if {test}; then {block}; else {other}; fi",
                f"if {test}; then {block}; elif {self.condition()}; then {other}; fi", f"{test} && {simple}",
                f"{test} || {{ {block}; }}", f"{test} && {{ {block}; }} || {{ {other}; }}", f"( {block} )",
                f"for {name} in 3 {self.number()}; do {body}; done", f"for i in {{1..2}}; do {body}; done",
                f"case ${name} in 1|3) {block};; 2*) {other};; *) {simple};; esac", f"{{ {block}; }}",
            ],
            [
                f"for i in $(seq 2); do {body}; done", f"for ((i = 0; i < 2; i++)); do {body}; done",
                f"while read {name}; do {body}; done < more.txt", f"cat more.txt | while read i; do {body}; done",
                f"n=0; while [ $n -lt 2 ]; do n=$((n + 1)); {body}; done", f"{{ {block}; }} | cat",
                f"case ${name} in 1) {block};& 2) {other};; esac", f"for i; do {body}; done",
                f"{test} && {simple} 2>&1 | cat", f"n=; until [ -n \"$n\" ]; do n=1; {body}; done",
                f"{{ {block}; }} & wait", f"echo $({block}) >/dev/null",
            ],
        )  # fmt: skip

    def start(self):
        """Return a command that starts vLLM. Background servers get --port 1, which the stub recognizes."""
        more = self.one_of(
            [
                "",
                "$F",
                '"${L[@]}"',
                '$F "${L[@]}"',
                '${C:+--max-num-seqs "$C"}',
                '"${L[@]+"${L[@]}"}"',
                '${L[@]+"${L[@]}"}',
            ],
            ["${L[*]}", '"${L[@]:0:2}"'],
        )
        serve = f"vllm serve org/m -tp {self.number()} {more}"
        return self.one_of(
            [
                serve, serve, f"exec {serve}", f"VLLM_B={self.number()} {serve}", f"nohup {serve} >/dev/null 2>&1",
                f"{serve} --port 1 &", f"for i in 1 2 3; do {serve} --port 1 & done", f"{serve} 2>&1 | cat",
                f"if {self.condition()}; then {serve}; else {serve} --seed 9; fi", f"env VLLM_A=5 {serve}",
                f"run() {{ {self.statement(0, 'function')}; {serve}; }}; run {self.number()}",
            ],
            [
                f"for i in $(seq $A); do {serve} --port 1 & done", f"env -u VLLM_A {serve}", f"command {serve}",
                f"{serve} --port 1 & {self.condition()} && {{ {serve} --port 1 & }}", f"eval {serve}",
                f"{serve} --port 1 & seq 2 | xargs -I{{}} {serve} --port 1", "bash -c 'vllm serve org/m -tp ${A:-7}'",
                f"for i in 1 2; do {self.statement(0, 'loop')}; {serve} --port 1 & done", f"{serve}; {serve}",
                f"{self.condition()} && {serve} || {serve} --seed 9", f"time {serve}", f"bash <<< '{serve}'",
            ],
        )  # fmt: skip
