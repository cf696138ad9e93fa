"""Example files: the Leaf River near Collins, Mississippi, daily from 1952 to 1962 (see CREDIT.txt), and settings."""

from pathlib import Path

AREA_KM2 = 1944
FITTED_UNTIL = "1960-09-30"
RECORD = Path(__file__).with_name("leaf_river.csv")
CREDIT = Path(__file__).with_name("CREDIT.txt")
STUDY = Path(__file__).with_name("study.toml")
SCHEME = Path(__file__).with_name("leaf_river_scheme")  # from `floodfan.demo.scheme_data`
