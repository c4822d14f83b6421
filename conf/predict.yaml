model: null # a run directory, or its model/ directory
images: null # an image, or a directory with images at any depth
out: detections.json # .json: all detections in COCO format; .csv: the confident ones
pictures: null # a directory for visualizations of the confident detections
min_score: null # the minimum score of a confident detection; null: the threshold of its class
ids_from: null # a COCO file whose image and category ids the output uses
allow_custom_code: false # import the components outside micl that the model names
trainer:
  accelerator: auto
  precision: auto
