from dataclasses import replace

import pytest
from assertions import list_codes
from forecast_helpers import doubt_latest_flow

from floodfan.domain.basin_config import BasinConfig
from floodfan.reports.summaries.bulletin import build_bulletin, determine_alert, summarize_cycle

DISTANT_STAGE = {"levels_m": {"warning": 900.0}}


def get_alert_codes(forecast):
    return list_codes([determine_alert(forecast, has_cautions=False).message])


def test_bulletin_leads_with_level_time_color_and_probability(flood_forecast, add_stages):
    warning_m, guaranteed_m = flood_forecast.peak_m3s.quantile([0.3, 0.8]) / 100
    forecast = add_stages(levels_m={"warning": warning_m, "guaranteed": guaranteed_m})
    bulletin = build_bulletin(forecast)
    outlook = forecast.outlook()
    assert bulletin.lead.parameters == {"level_m": outlook.peak_level_m.q50, "time": outlook.peak_time.q50}
    assert bulletin.alert.color == "yellow"
    assert bulletin.alert.statement.code == "bulletin.color_likely"
    assert bulletin.alert.statement.parameters["probability"] == pytest.approx(0.7, abs=0.01)
    [possible] = (message for message in bulletin.alert.qualifications if message.code == "bulletin.color_possible")
    assert possible.parameters["color"].code == "reports.color_orange"
    assert possible.parameters["probability"] == pytest.approx(0.2, abs=0.01)


def test_bulletin_without_rating_leads_with_flow(flood_forecast):
    bulletin = build_bulletin(flood_forecast)
    assert bulletin.lead.parameters["flow_m3s"] == flood_forecast.outlook().peak_m3s.q50
    assert len(bulletin.threshold_probabilities) == len(flood_forecast.thresholds_m3s)


def test_bulletin_in_recession_leads_with_present_flow(flood_forecast):
    lead = build_bulletin(replace(flood_forecast, members=1e-3 * flood_forecast.members)).lead
    assert lead.parameters["present"].parameters["flow_m3s"] == flood_forecast.history.flow_m3s[-1]


def test_bulletin_with_suspect_observation_leads_with_both_outcomes(flood_forecast):
    assert build_bulletin(doubt_latest_flow(flood_forecast, 0.4)).lead.code == "reports.outlook_suspect"


def test_blue_stage_defaults_to_a_fraction_of_warning_flow(add_stages):
    assert add_stages(has_rating=False, flows_m3s={"warning": 500.0}).stages.flow_m3s["near_warning"] == 400


def test_blue_stage_can_be_a_flow_below_a_warning_level(add_stages):
    stage = add_stages(levels_m={"warning": 5.0}, flows_m3s={"near_warning": 123.0}).stages.loc["near_warning"]
    assert (stage.flow_m3s, stage.by_level) == (123, False)


def test_blue_stage_above_warning_is_refused():
    with pytest.raises(ValueError, match="near_warning"):
        BasinConfig.model_validate({"levels_m": {"near_warning": 6.0, "warning": 5.0}})


def test_distant_stage_gives_all_clear(add_stages):
    assert determine_alert(add_stages(**DISTANT_STAGE), has_cautions=False).color == "plain"


def test_no_color_is_given_without_stages_or_rating(flood_forecast, add_stages):
    assert get_alert_codes(flood_forecast) == ["bulletin.no_stages"]
    assert get_alert_codes(add_stages(has_rating=False, **DISTANT_STAGE)) == ["bulletin.no_rating"]


def test_other_scenario_withholds_all_clear(add_stages):
    forecast = replace(add_stages(**DISTANT_STAGE), others=(add_stages(levels_m={"warning": 1.0}),))
    assert get_alert_codes(forecast) == ["bulletin.other_scenario_alert"]


def test_caution_withholds_all_clear(add_stages):
    bulletin = build_bulletin(doubt_latest_flow(add_stages(**DISTANT_STAGE), 0.4))
    assert (bulletin.alert.color, bulletin.alert.message.code) == ("doubt", "bulletin.no_all_clear")
    assert "suspects.latest_flow" in list_codes(bulletin.cautions)


def test_narrow_flood_interval_does_not_withhold_all_clear(replace_holdout, basin):
    scheme = replace_holdout("outlooks", peak_coverage_90=0.75)
    forecast = scheme.forecast(replace(basin, config=BasinConfig(flows_m3s={"warning": 9000.0})), at="2004-04-01")
    bulletin = build_bulletin(forecast)
    assert bulletin.alert.color == "plain"
    assert "bulletin.narrow_intervals" in list_codes(bulletin.cautions)


def test_river_falling_from_above_a_stage_keeps_its_color(add_stages):
    forecast = add_stages(flows_m3s={"guaranteed": 1e-3})
    alert = determine_alert(replace(forecast, stages=forecast.stages.assign(chance=0.0)), has_cautions=False)
    assert (alert.color, alert.statement.code) == ("orange", "bulletin.color_reached")


def test_only_a_scenarios_probabilities_are_called_conditional(add_stages):
    forecast = add_stages(levels_m={"warning": 1.0})
    scenario = replace(forecast, rain_assumption=forecast.rain_assumption._replace(kind="none"))
    assert "reports.conditional_on_rain" not in get_alert_codes(forecast)
    assert "reports.conditional_on_rain" in get_alert_codes(scenario)


def test_cycle_summary_omits_standing_cautions(replace_holdout, basin, rising_time):
    scheme = replace_holdout("scores", coverage_90=0.53)
    forecast = doubt_latest_flow(scheme.forecast(basin, at=rising_time), 0.4)
    summary = summarize_cycle(forecast)
    assert set(forecast.verdict.cautions) - set(summary.cautions) == set(scheme.verdict.cautions)
    assert "suspects.latest_flow" in list_codes(summary.cautions)
    assert summary.details[-1].parameters == {"count": 1}


def test_cycle_summary_keeps_standing_caution_that_sets_status(unconverged_scheme, basin):
    assert summarize_cycle(unconverged_scheme.forecast(basin)).cautions[0].code == "reports.not_converged"


def test_cycle_summary_of_quiet_river_is_three_lines(replace_holdout, basin):
    scheme = replace_holdout("outlooks", peak_coverage_90=0.75)
    forecast = scheme.forecast(replace(basin, config=BasinConfig(flows_m3s={"warning": 9000.0})), at="2004-04-01")
    assert len(str(summarize_cycle(forecast)).splitlines()) == 3
