_target_: micl.data.tag_sources.ClassDirectories
root: null # contains a directory of images for each class
holdout: 0.1 # the fraction of images held out for evaluation
classes: null # such as [cat,dog]; null: all
negatives: [none, background, negative, negatives, empty, blank] # directories of images without any class
boxes: null # ground truth for evaluation only: a COCO file, or a directory of VOC or YOLO annotations
