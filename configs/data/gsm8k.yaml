# School mathematics problems with worked answers (Cobbe et al., 2021).
path: openai/gsm8k
subset: main
