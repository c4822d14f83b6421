_target_: micl.pipelines.curriculum.CurriculumPipeline
initializer: ${initializer}
segmenter: ${segmenter}
detector: ${detector}
curriculum: ${curriculum}
loss: ${loss}
backbone: ${backbone}
