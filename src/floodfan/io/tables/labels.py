"""Parsing of English and Chinese labels: the variable in a header, and the year, station and zone in a title."""

import re
import unicodedata
from functools import lru_cache

from floodfan.domain.variables import CANONICAL_NAMES, INTERVAL_BOUNDS, POOL_NAMES, TIME_PARTS, Variable
from floodfan.io.tables.table import Table
from floodfan.io.tables.units import BRACKETED_TEXT, KIND_PATTERNS, may_be_unit, split_unit
from floodfan.utils.text import normalize_text, remove_letter_spacing

OTHER_KIND = "other"  # a quantity that the model does not use
# Normalized headers of a long table: the column of values, and the column that names each row's variable.
VALUE_HEADER = re.compile(
    r"(?:values?|(?:daily )?mean|result(?:at_obs(?:_elab)?)?|wert|(?:value ?/ ?)?valeur|valor|数?值)"
    r"(?: ?[(\[](?P<unit>.+)[)\]])?"
)
PARAMETER_HEADER = re.compile(
    r"(?:param(?:eter)?|variable|element)(?:[ _]?(?:name|code|id))?(?: ?/ ?paramètre)?|grandeur_hydro(?:_elab)?|"
    r"(?:观测)?(?:要素|项目)(?:名称)?"
)
# Words that make a header or a title name something other than an observed series.
OTHER_QUANTITY = re.compile(
    r"\b(sim(ulated)?|model(l?ed)?|computed|forecast|predicted|cum(ulative)?|acc(umulated)?|max(imum)?|min(imum)?|"
    r"peak|dew(point)?|accum|probability|velocity|soil|ground ?water|base|snow|warning|duration|outflow|actual|"
    r"anomaly|normal|deficit|excess|effective|loss|index|ratio|percent(ile)?|antecedent|sediment|storage|"
    r"cumul\w*|prob|fcst|ytd|(?:to|this) (?:date|year|month)|anom|clim\w*|frac(?:tion)?|pct|chance|"
    r"water temp\w*|temp\w* water)\b|"
    r"模拟|预报|计算|累|净|合计|概率|站数|日数|模数|流速|距平|百分|多年|常年|含沙|输沙|水温|地温|蓄水|地下水|冰|"
    r"最[大小高低]|露点|警戒|保证|历时|出库|前期"
)

_MAX_HEADER_LENGTH = 200
_MAX_QUALIFIER_LENGTH = 24
_KINDS_BY_CANONICAL_NAME = {name: kind for kind, name in CANONICAL_NAMES.items() if kind not in POOL_NAMES}
_KINDS_BY_CANONICAL_NAME |= {"time": "time", "event": "event"}
_CANONICAL_STATION_NAME = re.compile(r"(rain)_(.+)_(mm)|(upstream)_(.+)_(m3s)", re.IGNORECASE)
# These must match the whole header, after its spaces, punctuation and brackets are removed.
_FULL_HEADER_PATTERNS = {
    "time": r"(obs|observation|local|utc|gmt)?"
    r"(date|time|datetime|timestamp|tm|dt|datum|zeit|ymdh?m?|yyyymmdd(hh(mm)?)?)(utc|gmt|local|lst)?"
    r"|(date|time)(and)?(date|time)|hhmm(ss)?|mmdd|monthday|ddmmyyyy"
    r"|(观测|采集|数据|北京)?(日期|时间|日期时间|时刻)|年月日?时?分?|月日时?分?|时分|yearmonth",
    "start": r"(start|begin|from)(time|date|hhmm|mmdd)?|bgtm|(开始|起始|起|启用)(时间|时刻|时分|日期|年?月日)?",
    "end": r"(end|to|until)(time|date|hhmm|mmdd)?|endtm|(结束|终止|截止|止|讫)(时间|时刻|时分|日期|年?月日)?",
    "year": r"year|yr|yyyy|年份?",
    "month": r"month|mon|mnth|mo|月份?",
    "day": r"day|dd|dy|da|日",
    "day_of_year": r"doy|[jy]day|julian(day)?|day(of|in)year|日序",
    "hour": r"hour|hr|hh|小?时",
    "minute": r"minute|min|分钟?",
    "event": r"(event|flood)(id|no|name)?|洪号|(洪水)?(场次|编号)",
    "station": r"(station|site|gau?ge)(id|no|number|code|name)?|[a-z]+station(id|number|code)|codestation|stcd|stnm"
    r"|(测站|站点)(编[码号]|名称|名)?|站码|站名|站号",
    "duration_days": r"periodover.*measured|daysofaccumulation",
    "tmax": r"t(emp(erature)?)?max|max(imum)?t(emp(erature)?)?|日?最高(气温|温度)",
    "tmin": r"t(emp(erature)?)?min|min(imum)?t(emp(erature)?)?|日?最低(气温|温度)",
    "unused": r"unused|intv|dyp",  # the last two are read with DRP
}
# One word of a header must match one of these. The first kind to match has priority.
_KEYWORD_PATTERNS = {
    "rain": r"rain(fall)?|prec(ip(itation)?)?|pr?cp|pobs|ppt|ptot|drp|降[雨水]量?|雨量",
    "pet": r"pet|evap(o|oration|otranspiration)?|et[op]|et?pot|potevap|pevap|dye|蒸散?发量?|蒸散量?",
    "upstream": r"upstream|releases?|上游",
    "flow": r"flow|streamflow|discharge|inflow|runoff|qobs|inq|流量|径流[量深]?|(?:来|入库)水量",
    "level": r"level|waterlevel|stage|height|水位",
    "temp": r"temp(erature)?|tmean|tavg|tair|气温|温度",
}
_ANY_KEYWORD = "|".join(_KEYWORD_PATTERNS.values())
# A symbol identifies a kind only if every other word is a number or a qualifier.
_KINDS_BY_SYMBOL = {
    **dict.fromkeys(("e", "em", "ep", "et"), "pet"),
    "p": "rain",
    "q": "flow",
    "z": "level",
    "t": "temp",
}
# Words that change neither the kind nor the station.
_STOP_WORDS = (
    r"avg|average|mean|areal?|basin|catchment|total|sum|obs(erved)?|hourly|daily|monthly|amount|depth|rate|inc|in|at|"
    r"面|平均|流域|实测|时段|逐?[时日月]|小时"
)
_NOT_A_SERIES = re.compile(
    rf"{OTHER_QUANTITY.pattern}|\b(since|type|source|days|hours|grade|spec|out|error|std|count|units?|form|"
    r"unc(?:ertainty)?|stdev|err|bias|qual|attributes|indicator|method)\b|"
    r"\b(flags?|cd|code|quality|qc|symbol|status)$|编号|注解|标志"
)
# Beside any kind but rain and inflow, every word must be a qualifier. Another word may change what is measured.
_COMMON_QUALIFIERS = (
    r"values?|data|units?|measured|recorded|inst(antaneous)?|ave?|per|day|of|the|0|601|(?!x?10+$)\w*\d{4,}\w*|"
    r"\d|模型采用|采用|数据|资料|观测|瞬时|单位|均|值|量|总|\w{0,8}站(点?[a-z\d]{0,3})"
)
_QUALIFIERS_BY_KIND = {
    "flow": r"q|river|stream|water|channel|gau?ged|vol(ume(tric)?)?|res(ervoir)?|outlet|watercourse|débit|"
    r"入库|河道|断面|出口|洪水",
    "level": r"[zh]|water|river|lake|reservoir|pool|gau?ge|stream|surface|elevation|datum|n[ag]vd\d*|a?msl|aod|ahd|"
    r"niveau|d|eau|水?库|坝[上前]|河道|湖|吴淞|黄海|珠江|大沽|废黄河|冻结|假定|国家|基[准面]|高程",
    "pet": r"e|et|pot(ential)?|ref(erence)?|pan|open|water|penman|monteith|pm|fao\d*|hargreaves|oudin|priestley|taylor|"
    r"thornthwaite|hamon|makkink|morton|short|crop|grass|水面|潜在|参考|作物|能力|皿|器",
    "temp": r"t|air|ambient|dry|bulb|2m|空气|大气",
}
_SYMBOL_WITH_UNIT = re.compile(r"(q(?:obs)?|p|e|pet|etp|z)(ls|m3s|cms|cfs|mm[dh]?)", re.IGNORECASE)
_R_COLUMN_NAME = re.compile(r"([\w.]+?)\.\.+(\w+(?:\.\w+)?)\.")  # make.names turns Flow (m3/s) into Flow..m3.s.
_TRADITIONAL_TO_SIMPLIFIED = str.maketrans("時間開結", "时间开结")
_CHINESE_KEYWORD = re.compile(
    "|".join(word for word in f"{_ANY_KEYWORD}|平均|流域|实测|时段".split("|") if not word.isascii())
)
# A word that is part of a unit or a scale factor.
_MEASURE_WORD = re.compile(
    r"^(?:met[er]|lit[er]|gal|f[eo][eo]t|fu(?:ss|ß)|pie[ds]|inch|acre|cub|cum|cusec|deg|fahr|rankin|thous|hundr|tenth)|"
    r"illion|[米方升度尺寸秒吨万亿]|^[x×]?10+$"
)
_PERIOD = re.compile(
    r"\d+ ?(?:h(?:ou)?rs?|h|min|d|小时|分钟|天|日)(?![a-z])|daily|monthly|total|\bsum\b|intensity|"
    r"[日旬月年总](?=[降雨])|强度",
    re.IGNORECASE,
)

_YEAR = re.compile(r"(?<![\d.a-z])(?:1[89]|20)\d\d(?![\d号]|\.\d|[-/.年]\d\d?[-/.月]\d| ?(?:km|m\b|sq|平方|米))", re.I)
_CHINESE_YEAR = re.compile(r"[一二][九\u3007○零][\u3007○零一二三四五六七八九]{2}(?=年)")
_CHINESE_DIGITS = str.maketrans("\u3007○零一二三四五六七八九", "000123456789")
_STATION_CODE = re.compile(
    r"(?<!stream )(?:\b(?:station|site|gauge|grdc)[ _-]?(?:id|no|number|code)\b\.?|测站编[码号]|站[码号])"
    r"[ :=]*([a-z]{0,4}\d[\w.-]*)",
    re.IGNORECASE,
)
_STATION_NAME = re.compile(
    r"(?:^\W*(?:station|site|gauge)(?: name)? ?[:=]|(?:站名|测站名称|测站) ?[:=]) *([^\n;,:]*[^\s;,:])"
    r"|((?:(?![年表测])[\u3400-\u9fff]){1,8}?)(?:水文|水位|雨量|蒸发|气象)?站(?![名码号点])",
    re.IGNORECASE | re.MULTILINE,
)
# A line that names or describes the site, such as "Station: Rain Creek" or "Mean annual rainfall: 900 mm".
_SITE_LINE = re.compile(
    r"[^:]*: ?\d+(?:\.\d+)? ?[a-z][\w/]*$|"
    r"\W*(?:station|site|gauge|river|catchment|remarks?)(?: name)? ?:|\W*station (?:name|descr)"
)
_CONTENT_LINE = re.compile(r"(?:content|parameter|variable|要素|项目)\b[ :]+(.+)")
_INCIDENTAL_WORDS = re.compile(
    r"(?:水文|水位|雨量|流量|蒸发|气象)站|sea level|rain gauge|(?:quality|qc) \w+|站\w?编[码号]"
)
_OTHER_TABLE_SUBJECT = re.compile("含沙|输沙|水温|蓄水|冰|sediment")
# Only a negative number or a repeated digit, since "Missing days: 12" is a count.
_MISSING_CODE = re.compile(
    r"(?:missing|no[ _]?data|\bgap|inval|缺测)(?:(?!days|count|number)[^\d\n]){0,40}?"
    r"(-\d+(?:\.\d+)?|([1-9])\2\.?\2+(?:\.\2+)?)(?!\d)",
    re.IGNORECASE,
)
_ZONE = re.compile(r"(?:time ?zone|times? (?:are |is )?in|时区)[ :=]*((?:utc|gmt) ?(?:[-+]\d\d?(?::?\d\d)?)?(?![\w/]))")


# Headers


@lru_cache(maxsize=10_000)
def parse_header(header: str) -> Variable | None:
    """Return the variable that `header` names, or None if it names none or has a word that is not recognized."""
    text = remove_letter_spacing(unicodedata.normalize("NFKC", header[:_MAX_HEADER_LENGTH]).strip().lstrip("# "))
    if variable := _parse_canonical_name(text):
        return variable
    if match := _SYMBOL_WITH_UNIT.fullmatch(text):
        text = f"{match[1]} ({match[2]})"
    elif match := _R_COLUMN_NAME.fullmatch(text):
        text = f"{match[1]} ({match[2].replace('.', '/')})"
    text, unit, unit_remark = split_unit(text)
    if kind := _match_bound_part(text):
        return Variable(kind)
    kind = _match_full_header(text)
    if kind is None:
        return _parse_series_header(text, unit, unit_remark)
    if kind not in CANONICAL_NAMES:
        return Variable(kind, unit=unit)
    words = _split_words(" ".join([*BRACKETED_TEXT.findall(text), unit_remark]))
    return _check_qualifiers(Variable(kind, unit=unit), "temp", words, text)  # tmax or tmin


def get_header_kind(header: str) -> str:
    """Return the kind of variable that `header` names, or ""."""
    variable = parse_header(header)
    return variable.kind if variable else ""


def _parse_canonical_name(text: str) -> Variable | None:
    if kind := _KINDS_BY_CANONICAL_NAME.get(text.lower()):
        unit = text.lower().rpartition("_")[2] if kind in CANONICAL_NAMES else None
        return Variable(kind, unit=unit, is_explicit=True)
    if match := _CANONICAL_STATION_NAME.fullmatch(text):
        kind, station, unit = filter(None, match.groups())
        return Variable(kind.lower(), station, unit.lower(), is_explicit=True)
    return None


def _match_bound_part(text: str) -> str | None:
    """Return a kind such as start_hour if `text` names a part of an interval's start or end."""
    letters = re.sub(r"[\W_]", "", text.lower())
    for bound in INTERVAL_BOUNDS:
        for part in TIME_PARTS:
            if re.fullmatch(f"(?:{_FULL_HEADER_PATTERNS[bound]})(?:{_FULL_HEADER_PATTERNS[part]})", letters):
                return f"{bound}_{part}"
    return None


def _match_full_header(text: str) -> str | None:
    letters = re.sub(r"[\W_]", "", re.sub(r"[(\[].*", "", text).lower()).translate(_TRADITIONAL_TO_SIMPLIFIED)
    return next((kind for kind, pattern in _FULL_HEADER_PATTERNS.items() if re.fullmatch(pattern, letters)), None)


def _parse_series_header(text: str, unit: str | None, unit_remark: str) -> Variable | None:
    """Parse a header by its keywords. `text`, `unit` and `unit_remark` are the results of `split_unit`."""
    spaced_text = text.replace("_", " ")
    period = "".join(_PERIOD.findall(spaced_text.lower()))
    kind, other_words = _match_keywords(_split_words(_PERIOD.sub(" ", spaced_text)))
    if kind is None or _NOT_A_SERIES.search(re.sub("units?", "", unit_remark.lower())):
        return None
    repeated_unit = (unit or "").replace("/", "")  # as in pet_mm (mm)
    other_words = [word for word in other_words if word.lower() != repeated_unit]
    unit = unit or ("mm" if "径流深" in text else None)
    if kind in ("rain", "upstream"):  # their other words name a station
        inches = next((word for word in other_words if word.lower() in ("inch", "inches")), "")
        return Variable(kind, "_".join(other_words), unit, period=period, unknown_unit=inches)
    if kind != "temp" and (location := re.search(r"\b(?:at|station|site) ([^(\[]+)", text, re.IGNORECASE)):
        other_words = [word for word in other_words if word not in _split_words(location[0])]
    variable = Variable(kind, unit=unit, period=period)
    return _check_qualifiers(variable, kind, [*other_words, *_split_words(unit_remark)], text)


def _match_keywords(words: list[str]) -> tuple[str | None, list[str]]:
    """Return the one kind that `words` name, and the words that are neither keywords nor stop words."""
    lowercase_words = [word.lower() for word in words]
    if _NOT_A_SERIES.search(" ".join(lowercase_words)):
        return None, []
    kinds = [
        kind
        for kind, pattern in _KEYWORD_PATTERNS.items()
        if any(re.fullmatch(pattern, word) for word in lowercase_words)
    ]
    if kinds[:1] in (["rain"], ["pet"]) and "height" in lowercase_words:
        kinds.remove("level")
    if len(kinds) > 1 and kinds != ["upstream", "flow"]:
        return None, []
    other_words = [word for word in words if not re.fullmatch(f"{_ANY_KEYWORD}|{_STOP_WORDS}", word.lower())]
    if kinds:
        return kinds[0], [word for word in other_words if kinds[0] != "upstream" or word.lower() != "q"]
    if other_words and (symbol_kind := _KINDS_BY_SYMBOL.get(other_words[0].lower())):
        qualifiers = rf"\d+|{_QUALIFIERS_BY_KIND.get(symbol_kind, '')}"
        if all(re.fullmatch(qualifiers, word.lower()) for word in other_words[1:]):
            return symbol_kind, other_words[1:]
    return None, []


def _check_qualifiers(variable: Variable, kind: str, words: list[str], header: str) -> Variable | None:
    """Return None if any of `words` is not a qualifier of `kind`, unless it may be the unit that `variable` lacks."""
    pattern = "|".join((_COMMON_QUALIFIERS, _QUALIFIERS_BY_KIND[kind], _STOP_WORDS, _KEYWORD_PATTERNS[kind]))
    unknown_words = [word for word in map(str.lower, words) if not _is_qualifier(word, pattern)]
    # A Chinese character that ends an English header is a sign such as °F in the wrong encoding.
    is_garbled = not _CHINESE_KEYWORD.search(header) and re.search(r"[(\[ ][\u3400-\u9fff][)\]]?$", header)
    units = [word for word in unknown_words if may_be_unit(word) or _MEASURE_WORD.search(word) or is_garbled]
    if units and not variable.unit:
        return variable._replace(unknown_unit=units[0])
    return None if unknown_words else variable


def _is_qualifier(word: str, pattern: str) -> bool:
    if word.isdigit():  # a sensor's number, unless it is a scale factor
        return not _MEASURE_WORD.search(word)
    return bool(re.fullmatch(pattern if word.isascii() else f"(?:{pattern})+", word[:_MAX_QUALIFIER_LENGTH]))


def _split_words(text: str) -> list[str]:
    """Split at punctuation and in camel case. Chinese has no spaces, so it is split around its keywords."""
    spaced_text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", _CHINESE_KEYWORD.sub(r" \g<0> ", text))
    return [
        part
        for word in re.split(r"[\W_]+", spaced_text)
        for part in (re.findall(r"[a-zA-Z]+|\d+", word) if _is_numbered_keyword(word) else [word])
        if part
    ]


def _is_numbered_keyword(word: str) -> bool:
    """Return whether `word` is like P1, ET0 or rain2."""
    match = re.fullmatch(r"([a-z]+)\d+", word.lower())
    return bool(match and (match[1] in _KINDS_BY_SYMBOL or re.fullmatch(_ANY_KEYWORD, match[1])))


# Titles


def list_captions(table: Table) -> list[str]:
    """Return every text that may describe `table`, the most specific first."""
    return [table.title, table.label, *table.earlier_titles, table.sheet, table.file_stem]


def find_years(table: Table) -> list[int]:
    """Return the years of the first caption that has any. Those of the title must agree with the label's."""
    title_years = _list_years(table.title)
    label_years = _list_years(table.label)
    if title_years and label_years and not label_years[0] <= title_years[0] <= title_years[-1] <= label_years[-1]:
        is_water_year = title_years[-1] - title_years[0] == 1  # the label may name either of its two years
        if is_water_year and label_years[0] in title_years:
            return title_years
        return [year for year in title_years if year in label_years]
    return next(filter(None, map(_list_years, list_captions(table))), [])


def list_kinds(text: str) -> list[str]:
    """Return the kinds of series that `text` names, with `OTHER_KIND` for a quantity that is not modelled."""
    lines = [line for line in map(normalize_text, text.replace("_", " ").splitlines()) if not _SITE_LINE.match(line)]
    lines = [_INCIDENTAL_WORDS.sub(" ", line) for line in lines]
    content_lines = [match[1] for line in lines if (match := _CONTENT_LINE.search(line))]
    for candidate_lines in (content_lines, lines):
        if kinds := [kind for line in candidate_lines for kind in _list_line_kinds(line)]:
            return list(dict.fromkeys(kinds))
    return []


def find_kinds(table: Table) -> list[str]:
    """Return the kinds named by the first caption of `table` that names any."""
    return next(filter(None, map(list_kinds, list_captions(table))), [])


def find_station_code(table: Table) -> str:
    """Return the station code in the title of `table`, or "" unless there is exactly one."""
    codes = set(_STATION_CODE.findall(unicodedata.normalize("NFKC", table.title)))
    return codes.pop().rstrip(".") if len(codes) == 1 else ""


def find_station(table: Table) -> str:
    """Return the name, or else the code, of the station in the nearest title that has one."""
    for title in (table.title, *table.earlier_titles):
        text = unicodedata.normalize("NFKC", title)
        if name := _STATION_NAME.search(text):
            return (name[1] or name[2]).partition("  ")[0]
        if code := _STATION_CODE.search(text):
            return code[1]
    return ""


def list_missing_codes(table: Table) -> list[float]:
    """Return the codes that the title of `table` declares for a missing value."""
    return [float(code[1]) for code in _MISSING_CODE.finditer(table.title)]


def find_time_zone(table: Table) -> str | None:
    """Return the zone, such as "utc+10", that the title of `table` declares."""
    match = _ZONE.search(normalize_text(table.title))
    return match[1].strip() if match else None


def _list_years(text: str) -> list[int]:
    text = _CHINESE_YEAR.sub(lambda year: year[0].translate(_CHINESE_DIGITS), normalize_text(text))
    return sorted({int(year) for year in _YEAR.findall(_STATION_CODE.sub("", text))})


def _list_line_kinds(line: str) -> list[str]:
    kinds = [kind for kind, words in KIND_PATTERNS.items() if re.search(f"(?<![a-z])(?:{words})(?![a-z])", line)]
    is_other = OTHER_QUANTITY.search(line) and (kinds or _OTHER_TABLE_SUBJECT.search(line))
    return [OTHER_KIND] if is_other else kinds
