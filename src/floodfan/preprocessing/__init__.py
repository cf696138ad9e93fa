"""From the raw series that `io` reads to a validated `Basin`.

One rain value passes through these modules, in this order:

    intervals    `build_intervals`         its timestamp becomes a time interval on the record's clock
    merging      `build_observations`      it is range-checked, and merged with those of other sources
    resampling   `resample_observations`   it is divided among the model's steps
    areal_rain   `compute_areal_rain`      it is weighted with the other gauges
    records      `build_basin`             it is part of `Basin.rain_mm`

`pool_records` adds the inflow that `pool_inflow` back-calculates from a reservoir's storage and release.
`checks` rejects whole records, `faults` reports suspect values, and `scenarios` resamples future forcing.
"""
