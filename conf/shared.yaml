# Values that several roles interpolate. No role reads another role's keys, so each can be replaced alone.
shared:
  default_collages:
    share: 0.1
    limit: 1000
    weight: 0.6
    in_place: 0.5
    groups: 5
    group_size: 4
    min_size: 0.12
    max_size: 0.65
  # The splitter's copy-paste settings: those of the detector, or the defaults if it has none.
  collages: ${oc.select:detector.collages,${shared.default_collages}}
