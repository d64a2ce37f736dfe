//! Holds the phrases that inject inserts, for each supported language. The lists are model-written.

/// One language's lists. Each list is a string of phrases separated by commas.
pub struct WordLists {
    /// The ISO 639-1 code.
    pub language: &'static str,
    /// What a speaker says while hesitating.
    pub fillers: &'static str,
    /// What a speaker says before correcting a word.
    pub corrections: &'static str,
    /// What a speaker says before starting a sentence again.
    pub restarts: &'static str,
    /// Groups of words that speakers mix up: weekdays, months and numbers.
    pub word_categories: [&'static str; 3],
}

pub const LANGUAGES: [WordLists; 7] = [
    WordLists {
        language: "en",
        fillers: "um,uh,er,you know,like,hmm,uh,um",
        corrections: "no,I mean,no wait,sorry,or rather,make that",
        restarts: "uh,um,hang on,wait",
        word_categories: [
            "Monday,Tuesday,Wednesday,Thursday,Friday,Saturday,Sunday",
            "January,February,March,April,June,July,August,September,October,November,December",
            "two,three,four,five,six,seven,eight,nine,ten,eleven,twelve,twenty,thirty",
        ],
    },
    WordLists {
        language: "de",
        fillers: "äh,ähm,also,halt,hm,sozusagen",
        corrections: "nein,ich meine,Moment,beziehungsweise,Entschuldigung",
        restarts: "äh,also,Moment",
        word_categories: [
            "Montag,Dienstag,Mittwoch,Donnerstag,Freitag,Samstag,Sonntag",
            "Januar,Februar,März,April,Mai,Juni,Juli,August,September,Oktober,November,Dezember",
            "zwei,drei,vier,fünf,sechs,sieben,acht,neun,zehn,elf,zwölf,zwanzig",
        ],
    },
    WordLists {
        language: "es",
        fillers: "eh,este,pues,o sea,bueno,mmm",
        corrections: "no,digo,perdón,quiero decir,mejor dicho",
        restarts: "eh,a ver,espera",
        word_categories: [
            "lunes,martes,miércoles,jueves,viernes,sábado,domingo",
            "enero,febrero,marzo,abril,mayo,junio,julio,agosto,septiembre,octubre,noviembre,diciembre",
            "dos,tres,cuatro,cinco,seis,siete,ocho,nueve,diez,once,doce,veinte",
        ],
    },
    WordLists {
        language: "fr",
        fillers: "euh,ben,bah,du coup,genre,hein",
        corrections: "non,je veux dire,pardon,enfin,plutôt",
        restarts: "euh,attends,enfin",
        word_categories: [
            "lundi,mardi,mercredi,jeudi,vendredi,samedi,dimanche",
            "janvier,février,mars,avril,mai,juin,juillet,août,septembre,octobre,novembre,décembre",
            "deux,trois,quatre,cinq,six,sept,huit,dix,onze,douze,vingt",
        ],
    },
    WordLists {
        language: "it",
        fillers: "ehm,eh,cioè,tipo,insomma,diciamo",
        corrections: "no,anzi,volevo dire,scusa,o meglio",
        restarts: "ehm,aspetta,cioè",
        word_categories: [
            "lunedì,martedì,mercoledì,giovedì,venerdì,sabato,domenica",
            "gennaio,febbraio,marzo,aprile,maggio,giugno,luglio,agosto,settembre,ottobre,novembre,dicembre",
            "due,tre,quattro,cinque,sette,otto,nove,dieci,undici,dodici,venti",
        ],
    },
    WordLists {
        language: "nl",
        fillers: "eh,ehm,nou,zeg maar,dus,hm",
        corrections: "nee,ik bedoel,sorry,of eigenlijk",
        restarts: "eh,wacht,nou",
        word_categories: [
            "maandag,dinsdag,woensdag,donderdag,vrijdag,zaterdag,zondag",
            "januari,februari,maart,april,mei,juni,juli,augustus,september,oktober,november,december",
            "twee,drie,vier,vijf,zes,zeven,acht,negen,tien,elf,twaalf,twintig",
        ],
    },
    WordLists {
        language: "pt",
        fillers: "é,hum,tipo,né,então,ahn",
        corrections: "não,quer dizer,aliás,desculpa,ou melhor",
        restarts: "hum,espera,então",
        word_categories: [
            "segunda-feira,terça-feira,quarta-feira,quinta-feira,sexta-feira,sábado,domingo",
            "janeiro,fevereiro,março,abril,maio,junho,julho,agosto,setembro,outubro,novembro,dezembro",
            "dois,três,quatro,cinco,seis,sete,oito,nove,dez,onze,doze,vinte",
        ],
    },
];
