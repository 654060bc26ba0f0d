# What to run. docs/config.md lists every key; any of them also works as --config key=value.
device: auto # auto, cpu or cuda
scale: auto # small or paper; auto is paper on a GPU and small on a CPU
image: cuda13 # cuda12 for drivers older than 580; none for the current Python
gpu: a100-40gb # paper scale is predicted for this GPU; docs/gpus.md lists the others

# A list sweeps a parameter. `params` holds at both scales; `small` and `paper` add to it.
# What is not given keeps its default in the workload's setup(), which is the paper's value.
experiments:
  depth:
    title: Memory against layers
    question: Does Forward-Forward training need less memory than backprop, and from what depth?
    note: >-
      Forward-Forward (ff) trains each layer on a loss of its own, so it keeps no activations for a
      backward pass through the whole network. Each scenario trains a stack of fully connected
      layers on MNIST-sized images, and evaluates it.
    variants:
      backprop: Ordinary training, with one backward pass through all the layers.
      backprop_torch19: >-
        backprop as torch 1.9 ran it, keeping each ReLU's input. That the published figures came
        from that version is our inference; their author names none.
      checkpointed: backprop that recomputes activations instead of keeping them. Our addition.
      base_ff: >-
        Forward-Forward, one layer after another. Each layer trains on a cache of the outputs below
        it for the whole training set.
      lean_ff: base_ff with its caches on disk and finished layers' Adam state freed. Our addition.
      recurrent_ff: Forward-Forward in which each layer reads the one below and the one above, for 8 time steps.
    workload: &depth workflow/memrepro/experiments/depth.py
    figure: memory_vs_layers
    x: layers
    baseline: backprop
    predict: true
    steps: 1 # one step trains and evaluates a whole network
    repeats: 2
    params:
      variant: [backprop, backprop_torch19, checkpointed, base_ff, lean_ff, recurrent_ff]
      data: synthetic # or mnist, fashion-mnist, or a directory of IDX files
      max_batches: 2 # reaches the same peak as a full epoch; null runs the epoch
    small:
      layers: [2, 6, 10, 14, 18, 22]
      width: 320
      batch: 1280
      train_images: 3840
      test_images: 192
      eval_batch: 64
    paper:
      layers: [2, 7, 12, 17, 22, 27, 32, 37, 42, 47]
    published: # from the blog's text, which gives base_ff at 47 layers as 2.8 GB more than at 2
      backprop: [[2, 400 MB]]
      base_ff: [[2, 2 GB], [47, 4.8 GB]]

  evaluation:
    title: Memory against the size of an evaluation batch
    question: Is it evaluation that makes a shallow Forward-Forward network need so much memory?
    note: >-
      To classify an image, base_ff tries all 10 labels, so evaluation has 10 rows for each image.
      The blog says that it evaluated 10,000 images at once; its released code takes 1,000 at a time.
      This is base_ff with 2 layers. Its phase cache is a part of its phase train.
    workload: *depth
    x: eval_batch
    predict: true
    steps: 1
    repeats: 0
    params: { variant: base_ff, layers: 2, data: synthetic, max_batches: 2 }
    small: { eval_batch: [64, 640], width: 320, batch: 1280, train_images: 3840, test_images: 640 }
    paper: { eval_batch: [1000, 5000, 10000] }

  lstm_leak:
    title: The LSTM leak of 2017
    question: Does a bidirectional LSTM leak?
    note: >-
      The leak of 2017 was in cuDNN, which runs only on a GPU. A run on a CPU cannot test it: it
      shows only that the CPU's LSTM does not leak, and that the test would notice such a leak.
    variants:
      unidirectional: Four stacked LSTMs. One step is one forward pass.
      bidirectional: The same with both directions, which leaked in 2017.
      planted: A control. bidirectional, which also loses 74 KiB of the C heap at each step, the rate of 2017.
      undetached: A control. An LSTM cell whose state is never detached, so its graph grows.
      cycle: A control. An autograd function that keeps its own output, in a reference cycle.
      conv_cache: A control. A convolution over 150 lengths, for each of which the library keeps a kernel.
    controls: { planted: leak, undetached: leak, cycle: cycle, conv_cache: bounded }
    workload: workflow/memrepro/experiments/lstm_leak.py
    test: leak
    figure: leak
    params:
      variant: [unidirectional, bidirectional, planted, undetached, cycle, conv_cache]
    small: { batch: 8, length: 50, width: 64 }
    published: # (forwards, MiB gained), from t-vi's gist
      bidirectional, 2017:
        [[100, 0.0], [200, 1.9], [300, 22.8], [400, 23.1], [500, 23.9], [600, 34.0], [700, 34.3],
         [800, 46.3], [900, 46.6], [1000, 57.0], [1100, 67.6], [1200, 67.7], [1300, 79.0],
         [1400, 90.1], [1500, 101.2]]
      unidirectional, 2017:
        [[100, 0.0], [200, 0.3], [300, 0.5], [400, 0.8], [500, 1.0], [600, 1.3], [700, 1.5],
         [800, 1.8], [900, 2.0], [1000, 2.5], [1100, 2.8], [1200, 3.0], [1300, 3.3], [1400, 3.5],
         [1500, 3.8], [1600, 4.0], [1700, 4.3], [1800, 4.5], [1900, 5.0], [2000, 5.3]]

  rnn_gradient:
    title: One RNN gradient, four ways
    question: Does automatic differentiation need more memory than a backward pass written by hand?
    note: >-
      The source plots resident memory over time at 50 steps, which is under "Memory over time".
      Resident memory can rank the variants differently from the peak.
    variants:
      autograd: HIPS autograd over NumPy.
      torch: torch.autograd.grad.
      manual: NumPy by hand, keeping every intermediate value.
      manual_lean: NumPy by hand, keeping few states and recomputing the rest. Our addition.
    workload: workflow/memrepro/experiments/rnn_gradient.py
    steps: 2 # every step does the same
    x: steps
    timeline_at: 50
    params:
      variant: [autograd, torch, manual, manual_lean]
      steps: [25, 50, 100, 200]

  memory_write:
    title: Writing into a buffer against concatenating
    question: Does writing into a preallocated buffer need less memory than torch.cat?
    note: >-
      A model appends one slot to its memory at each step. What it saves for the backward pass
      depends on the reader of that memory: none reads nothing, rnn keeps a copy of the slots, and
      weighted keeps the slots as they were given.
    variants:
      inplace: Writes each slot into one buffer, and returns a view of it.
      cat: Concatenates, which copies all the slots at each write.
    workload: workflow/memrepro/experiments/memory_write.py
    steps: 2 # every step does the same
    params:
      variant: [inplace, cat]
      reader: [none, rnn, weighted]
    small: { batch: 32, dimension: 256, repeat: 4 }

# Published claims. A tolerance is a share of the expected value: 0.1 for a stated figure,
# 0.25 for a rounded or noisy one.
claims:
  ff_per_layer:
    text: Forward-Forward (base_ff) grows by about 64 MB a layer
    source: &blog nebuly.com/blog/geoffrey-hinton-forward-forward
    quantity:
      experiment: depth
      field: &allocated cuda.allocated_peak_bytes # the source read torch.cuda.max_memory_allocated
      where: { variant: base_ff }
      reduce: slope
    expected: 64 MB
    tolerance: 0.1
    scale: paper
  ff_growth:
    text: Forward-Forward grows by 2.8 GB from 2 to 47 layers
    source: *blog
    quantity:
      experiment: depth
      field: *allocated
      where: { variant: base_ff, layers: [2, 47] }
      reduce: range
    expected: 2.8 GB
    tolerance: 0.1
    scale: paper
  ff_shallow:
    text: With few layers Forward-Forward needs about 2 GB
    source: *blog
    quantity: { experiment: depth, field: *allocated, where: { variant: base_ff, layers: 2 } }
    expected: 2 GB
    tolerance: 0.25
    scale: paper
  backprop_shallow:
    text: With few layers backprop needs about 400 MB
    source: *blog
    quantity: { experiment: depth, field: *allocated, where: { variant: backprop, layers: 2 } }
    expected: 400 MB
    tolerance: 0.25
    scale: paper
  ff_evaluation: &evaluation
    text: Evaluating all 10 labels partly explains that 2 GB (evaluation's peak over training's)
    source: *blog
    conditions: with 10,000 images at once, as the blog states
    quantity: &evaluation_over_training
      experiment: evaluation
      where: { eval_batch: 10000 }
      field: phases.evaluate.peak_bytes
      against_field: phases.train.peak_bytes
    relation: at least
    expected: 1
    tolerance: 0
    scale: paper
  ff_evaluation_released:
    <<: *evaluation
    conditions: with 1,000 images at a time, as its released code does
    quantity: { <<: *evaluation_over_training, where: { eval_batch: 1000 } }
  ff_saving_torch19: &saving
    text: Forward-Forward saves up to 45% against backprop on deep networks
    source: &post r/MachineLearning, post zqstlm
    conditions: with backprop as in torch 1.9, which we infer that the author used
    quantity: &best_saving
      experiment: depth
      field: *allocated
      where: { variant: base_ff }
      against: { variant: backprop_torch19 }
      saving: true
      reduce: max
    expected: 45%
    tolerance: 0.1
    scale: paper
  ff_saving:
    <<: *saving
    conditions: with today's torch, whose backprop needs less
    quantity: { <<: *best_saving, against: { variant: backprop } }
  recurrent_no_advantage:
    text: From 15 layers on, recurrent Forward-Forward has no clear advantage (its lowest peak over backprop's)
    source: *post
    quantity:
      experiment: depth
      field: *allocated
      where: { variant: recurrent_ff, layers: [17, 22, 27, 32, 37, 42, 47] }
      against: { variant: backprop }
      reduce: min
    relation: at least
    expected: 1
    tolerance: 0.1
    scale: paper
  # The gist takes its baseline after 100 forwards, so each rate is over the forwards after those.
  bidirectional_leak:
    text: The bidirectional LSTM gains 101 MiB of host memory in 1400 forwards (for each forward)
    source: &gist t-vi's gist 60515a24e1cbc4dc87897a6d8c224698
    quantity: { experiment: lstm_leak, where: { variant: bidirectional }, field: leak.host_bytes_per_step }
    relation: at least
    expected: 74 KiB
    tolerance: 0.25
    scale: paper
    device: cuda
  unidirectional_leak:
    text: The unidirectional LSTM gains 5.3 MiB of host memory in 1900 forwards (for each forward)
    source: *gist
    quantity: { experiment: lstm_leak, where: { variant: unidirectional }, field: leak.host_bytes_per_step }
    expected: 2.86 KiB
    tolerance: 0.25
    scale: paper
    device: cuda
