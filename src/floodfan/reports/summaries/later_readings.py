"""The caution on readings after a forecast's issue time that fill no step."""

from floodfan.forecasting.forecast import IssuedForecast
from floodfan.reports.formatting import describe_list, format_storage, join_sentences
from floodfan.reports.summaries.verdict import Caution, WarningCode
from floodfan.utils.messages import Message

_RAIN_MARGIN_MM = 10  # above the first step's median


def find_later_caution(forecast: IssuedForecast) -> Caution | None:
    """Return the readings that the forecast omits. It is a warning if the water or the rain is above the forecast."""
    if (text := _describe_readings(forecast, "reports.later_readings")) is None:
        return None
    if forecast.is_later_state_higher or _is_rain_higher(forecast):
        return Caution(WarningCode.LATER_READINGS, join_sentences(text, Message("reports.later_readings_higher")))
    return Caution(None, text)


def describe_later_warning(forecast: IssuedForecast) -> Message | None:
    """Return the sentence that leads a headline if later readings contradict the forecast."""
    is_higher = forecast.is_later_state_higher or _is_rain_higher(forecast)
    return _describe_readings(forecast, "reports.later_lead") if is_higher else None


def _is_rain_higher(forecast: IssuedForecast) -> bool:
    state = forecast.later_state
    return bool(state and state.readings.rain_mm > forecast.rain_mm.iloc[0].median() + _RAIN_MARGIN_MM)


def _describe_readings(forecast: IssuedForecast, code: str) -> Message | None:
    """Return the message `code`, with the time and the values of the readings that the members lack."""
    if forecast.later_state is None:
        return None
    readings = forecast.later_state.readings
    parts = [_describe_reading(name, value) for name, value in readings.values.items()]
    if _is_rain_higher(forecast) or (readings.rain_mm and not forecast.request.rain_so_far_mm):
        parts.append(Message("reports.later_rain", rain_mm=readings.rain_mm))
    return Message(code, time=readings.time, readings=describe_list(parts, len(parts))) if parts else None


def _describe_reading(name: str, value: float) -> Message:
    if name == "storage_m3":
        return Message("reservoirs.storage", millions=format_storage(value))
    return Message("reports.flow", flow_m3s=value) if name == "flow_m3s" else Message("reports.level", level_m=value)
