ops: {filler: 2, lowercase: {always: true}}
