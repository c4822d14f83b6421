defaults:
  - _self_
  - data: voc07

model: null # a run directory, or its model/ directory
detections: null # a COCO file with scores, or a COCO result list, scored instead of a model
ids_from: null # the COCO file that defines the ids of a result list; null: the data set's own
out: metrics.json
coco: true # also compute COCO's AP
allow_custom_code: false # import the components outside micl that the model names
trainer: {}
