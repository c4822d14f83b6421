model: null # a run directory
format: null # coco, voc or yolo: a data set; voc_results: files for the VOC server; onnx: the detector
out: null # a new directory, or a new .onnx or .json file
detections: null # a JSON file that `micl predict` wrote, exported instead of the run's own boxes
images: null # the directory of the images: those of `detections`, or the run's own if they have moved
min_score: null # the minimum score of a box in a data set; null: the confident ones; 0: all
split: null # the SET in comp4_det_SET_CLASS.txt; null: the run's data.eval_split, or else test
allow_custom_code: false # import the components outside micl that the run names
