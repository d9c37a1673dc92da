"""Words that nearly every text has, so that sharing one says nothing about two texts."""

# A word that matters in another of these languages, such as "car" or "war", is not listed.
_BY_LANGUAGE = {
    "English": """
        a about above after again all also am an and another any anything are aren as at be
        because been before being between both but by can cannot could couldn d did didn do does
        doesn doing don down during each else even ever for from get give go going got had hadn has
        hasn have haven having he hello her here hers herself hey hi him himself his how i if in
        into is isn it its itself just know let like ll m many me might mine more most much must my
        myself need no nor not now of off ok okay on once only or other our ours out over own
        please re really s same shall she should shouldn so some something such sure t tell than
        thank thanks that the their theirs them then there these they thing things this those
        through to too under until up us ve very want was wasn we were weren what when where which
        while who whom whose why will with would wouldn yes you your yours yourself
    """,
    "French": """
        au aux avec ce cette dans de des du elle en est et il j je l la le les ma mes mon n ne nous
        ou où pas qu que quel quelle qui sont sur tu un une vous à
    """,
    "German": """
        auf das dem den der ein eine einen er es für habe ich im ist mein meine mir mit nicht sie
        sind und von wie wir wo zu
    """,
    "Spanish, Portuguese and Italian": """
        al che com como con cuál cómo da del di e el ela ele em eu las lo los meu mi minha mis não
        o os para por qual qué se su um uma una y yo è é
    """,
    "Russian": """
        а в вы где да и из к как какая какой меня мне мой моя мы на не но о он она по с ты у что
        это я
    """,  # noqa: RUF001
}

STOP_WORDS = frozenset(word for words in _BY_LANGUAGE.values() for word in words.split())
