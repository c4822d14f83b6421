_target_: micl.data.tag_sources.TagTable
root: null # the image directory
tags: null # a CSV, TSV or xlsx table with the columns image and tags
holdout: 0.1 # the fraction of images held out for evaluation
classes: null # such as [cat,dog]; null: all
negatives: [none, background, negative, negatives, empty, blank] # tags that mean "none of the classes"
boxes: null # ground truth for evaluation only: a COCO file, or a directory of VOC or YOLO annotations
separator: null # the string between the tags in a cell; null: a semicolon
encoding: null # such as cp1252; null: Unicode
image_column: null # the heading of the image column; null: image, file name or similar
tag_columns: null # the headings of the tag columns, such as [species] or [cat,dog]; null: inferred
min_confidence: null # the confidence from which a row's tags are present; null: 0.5; 0: ignore the column
