"""An interpreter of printed readable rules, in English or Chinese. It shares no code with the package."""

import re

import numpy as np
import pandas as pd

NUMBER = r"[-+]?\d+(?:\.\d+)?"
MONTH_NAMES = list(pd.date_range("2000", periods=12, freq="MS").month_name())
COLUMNS = {
    "level": "level_m",
    "storage": "storage_m3",
    "inflow": "inflow_m3s",
    "release": "outflow_m3s",
    "flow": "flow_m3s",
    "rain": "rain_mm",
}
NAMES = "|".join(COLUMNS)
RULE_PATTERN = (
    r"(?:[Ii]f (.+), the .*)?changes (?:in .+? )?by (.+); "
    r"90% error range (\S+) to (\S+?)(?:, times (.+))?\.$"
)
# Applied in order, these give the English wording.
CHINESE_PHRASES = {
    "净入库流量": "net inflow",
    "入库流量": "inflow",
    "出库流量": "release",
    "蓄水量": "storage",
    "水位": "level",
    "流量": "flow",
    "雨量": "rain",
    r"较近(\d+)天最低值的涨幅": r"rise from \1-day low",
    r"常年同期(\d+)天变幅": r"normal \1-day change",
    r"未来\d+天[a-z]+变化为：": "changes by ",
    r"近(\d+)天([a-z]+)变化": r"\1-day \2 change",
    r"近(\d+)天": r"\1-day ",
    r"([a-z]+)距平": r"(\1 − norm)",
    "限制值": "limit",
    r"时值(\d+)月至(\d+)月": lambda match: (
        f"it is {MONTH_NAMES[int(match[1]) - 1]} to {MONTH_NAMES[int(match[2]) - 1]}"
    ),
    r"时值(\d+)月": lambda match: f"it is {MONTH_NAMES[int(match[1]) - 1]}",
    "^(否则，)?若": "If ",
    "，且": " and ",
    "，则": ", the ",
    "；90%误差范围为": "; 90% error range",
    "至": "to",
    "，再乘以": ", times ",
    "（": "(",
    "）": ")",
    "÷": "/",
    "。": ".",
}


def translate_chinese(sentence):
    for pattern, replacement in CHINESE_PHRASES.items():
        sentence = re.sub(pattern, replacement, sentence)
    return sentence


def remove_units(text):
    for unit, exponent in ((" million m³", 6), ("万m³", 4), ("亿m³", 8)):
        text = text.replace(unit, f"e{exponent}")
    return re.sub(r"(?<=\d) (?:m³/s|mm|m)\b", "", text).replace("−", "-")


def parse_reference_tables(notes, times):
    """Return the values at `times` of the tables that the English `notes` print, by the second word of their names."""
    tables = {}
    for note in notes:
        if entries := re.findall(r"(\S+) from (\d+ [A-Z]\w+)", remove_units(note)):
            values = pd.Series({pd.Timestamp(f"{date} 2000").strftime("%m%d"): float(value) for value, date in entries})
            tables[note.split()[1]] = values.to_numpy()[values.index.searchsorted(times.strftime("%m%d"), "right") - 1]
    return tables


class RuleInterpreter:
    def __init__(self, table, target, notes):
        self._table = table
        self._target = table[target]
        self._references = parse_reference_tables(notes, table.index)

    def evaluate_rules(self, sentences):
        """Return a row for each day: the first rule that matches, and its 5, 50 and 95% levels."""
        results = []
        for number, sentence in enumerate(sentences, 1):
            premise, formula, low, high, factor = re.search(RULE_PATTERN, remove_units(sentence)).groups()
            median = self._target + self._evaluate_expression(formula)
            factor = np.maximum(self._evaluate_expression(factor or "1"), 1)
            result = pd.DataFrame(
                {
                    "rule": number,
                    "q05": median + float(low) * factor,
                    "q50": median,
                    "q95": median + float(high) * factor,
                }
            )
            for condition in premise.split(" and ") if premise else ():
                result = result[self._evaluate_condition(condition)[result.index]]
            results.append(result)
        return pd.concat(results).pipe(lambda rows: rows[~rows.index.duplicated()]).sort_index()

    def _evaluate_condition(self, condition):
        if condition.startswith("it is"):
            months = [MONTH_NAMES.index(name) + 1 for name in re.findall(r"[A-Z]\w+", condition)]
            return self._table.index.to_series().dt.month.between(months[0], months[-1])
        expression, operator, threshold = re.fullmatch(r"(.+) ([>≤]) (\S+)", condition).groups()
        values = pd.Series(self._evaluate_expression(expression), self._table.index).round(6)
        return values > float(threshold) if operator == ">" else values <= float(threshold)

    def _evaluate_expression(self, text):
        table = self._table
        variables = {}
        features = {
            r"normal (\d+)-day change": lambda _: self._references["normal"],
            r"rise from (\d+)-day low": lambda days: self._target - self._target.rolling(int(days)).min(),
            r"(\d+)-day net inflow": lambda days: (table.inflow_m3s - table.outflow_m3s).rolling(int(days)).mean(),
            rf"(\d+)-day ({NAMES}) change": lambda days, name: table[COLUMNS[name]].diff(int(days)),
            r"(\d+)-day rain": lambda days: table.rain_mm.rolling(int(days)).sum(),
            r"\b(norm|limit)\b": self._references.get,
            rf"\b({NAMES})\b": lambda name: table[COLUMNS[name]],
        }
        for pattern, compute_feature in features.items():
            while match := re.search(pattern, text):
                name = f"x{len(variables)}"
                variables[name] = compute_feature(*match.groups())
                text = text.replace(match[0], name, 1)
        return eval(re.sub(r"per (\S+) of", r"/ \1 *", text).replace("×", "*"), {}, variables)
