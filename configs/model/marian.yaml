# Translation from English to German. For another pair, give its id: model=Helsinki-NLP/opus-mt-en-es
name: Helsinki-NLP/opus-mt-en-de
